"""Records the log-mel spectrograms of librosa and of Whisper's feature extractor, which tests/audio replays.

They need numba and transformers, which are slow to start. In an environment with librosa and transformers, run
`python -m tools.record_audio`.
"""

from pathlib import Path

import numpy as np

RECORDING = Path(__file__).parents[1] / "tests" / "audio" / "log_mel.npz"

_SMALL = {"sample_rate": 16000, "n_fft": 512, "hop_length": 160, "n_mels": 40}
CASES = {
    "librosa": {},
    "htk": _SMALL | {"htk": True, "norm": None, "fmin": 60, "fmax": 7600, "top_db": None},
    "short window": _SMALL | {"win_length": 399, "window": "hamming", "pad_mode": "reflect", "top_db": 40},
    "not centred": _SMALL | {"center": False, "window": "blackman", "power": 1, "amin": 1e-3, "fmin": 1200},
    "odd": {"sample_rate": 8000, "n_fft": 255, "hop_length": 300, "n_mels": 20, "pad_mode": "edge", "window": "boxcar"},
    "whisper": {"convention": "whisper"},
    "whisper large": {"convention": "whisper", "n_mels": 128},
}
"""The arguments of `rillet.audio.log_mel`."""


def _clips():
    """A loud and a quiet one, each with a gap of silence, so that the clamp acts and at two levels."""
    time = np.arange(4801)
    clip = 0.5 * np.sin(time**2 / 4000) + 0.05 * np.random.default_rng(0).standard_normal(len(time))
    clip[2000:3000] = 0
    return np.stack([clip, clip[::-1] / 30]).astype(np.float32)


def _answer(clip, convention="librosa", sample_rate=22050, amin=1e-10, top_db=80, **options):
    import librosa
    from transformers import WhisperFeatureExtractor

    if convention == "whisper":
        extract = WhisperFeatureExtractor(feature_size=options.get("n_mels", 80))
        return extract(clip, sampling_rate=16000, padding="longest", return_tensors="np").input_features[0]
    return librosa.power_to_db(
        librosa.feature.melspectrogram(y=clip, sr=sample_rate, **options), amin=amin, top_db=top_db
    )


if __name__ == "__main__":
    clips = _clips()
    answers = {name: np.stack([_answer(clip, **options) for clip in clips]) for name, options in CASES.items()}
    np.savez_compressed(RECORDING, clips=clips, **answers)
