"""The front end of audio models. Each function takes arrays or tracers, so it can stream and export with a model."""

from rillet.audio.filters import sosfilt
from rillet.audio.kaldi import fbank
from rillet.audio.mel import log_mel
from rillet.audio.resampling import resample

__all__ = ["fbank", "log_mel", "resample", "sosfilt"]
