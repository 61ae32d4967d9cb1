"""`rillet.audio` on arrays, against SciPy, librosa, Whisper's feature extractor and kaldi-native-fbank."""

import math
import subprocess
import sys

import kaldi_native_fbank as knf
import numpy as np
import pytest
from scipy import signal

import rillet
from rillet import audio
from tools.record_audio import CASES, RECORDING

RATES = [(44100, 16000), (16000, 44100), (48000, 16000), (8000, 16000), (44101, 16000), (16000, 44101), (8001, 8000)]


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def tones(frequencies, rate, count):
    return np.cos(2 * np.pi * frequencies[:, None] * np.arange(count) / rate + 1)


def decibels(error):
    return 20 * np.log10(np.abs(error).max())


def test_it_is_imported_on_first_use():
    code = "import sys, rillet; assert 'rillet.audio' not in sys.modules; rillet.audio.resample"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("source", "target"), [*RATES[:4], (2003, 1009)])
def test_resampling_is_scipys_with_the_same_filter(source, target):
    up, down = (rate // math.gcd(source, target) for rate in (target, source))
    taps, beta = signal.kaiserord(100, 0.1 / max(up, down))
    lowpass = signal.firwin(math.ceil(taps / 2 / up) * 2 * up + 1, 0.95 / max(up, down), window=("kaiser", beta))
    x = noise(2, 1500)
    expected = signal.resample_poly(x.astype(float), up, down, axis=-1, window=lowpass)
    np.testing.assert_allclose(audio.resample(x, source, target), expected.astype(np.float32), atol=3e-5, strict=True)


@pytest.mark.parametrize(("source", "target"), RATES)
def test_tones_pass_unchanged_or_not_at_all(source, target):
    """The error holds the ripple, the images and any shift in time. Whatever is left of a high tone is aliasing."""
    nyquist, count, inner = min(source, target) / 2, 2000, np.s_[:, 400:-400]
    count = max(count, count * source // target)
    low = np.linspace(0, 0.9 * nyquist, 4)
    y = audio.resample(tones(low, source, count).astype(np.float32), source, target)
    assert decibels((y - tones(low, target, y.shape[1]))[inner]) < -90
    if source > target:
        high = nyquist + (source / 2 - nyquist) * np.array([0, 0.001, 0.003, 0.1, 0.9])
        assert decibels(audio.resample(tones(high, source, count).astype(np.float32), source, target)[inner]) < -90


@pytest.mark.parametrize("length", [0, 1, 2, 440, 441, 442])
def test_a_clip_of_any_length_is_resampled_as_if_silence_followed(length):
    x = noise(length, 2)
    y = audio.resample(x, 44100.0, 16000, axis=0)
    assert y.shape == (math.ceil(length * 160 / 441), 2)
    np.testing.assert_allclose(y, audio.resample(np.pad(x.T, [(0, 0), (0, 999)]), 441, 160).T[: len(y)], atol=1e-6)


def test_equal_rates_change_nothing():
    x = noise(50).astype(float)
    np.testing.assert_array_equal(audio.resample(x, 8000, 8000), x, strict=True)


@pytest.mark.parametrize(
    "sos", [signal.butter(4, 5, "highpass", fs=96000, output="sos"), signal.ellip(4, 1, 80, 20, fs=48000, output="sos")]
)
def test_float32_keeps_its_precision_through_poles_near_one(sos):
    x = noise(2, 100_000) + 1
    expected = signal.sosfilt(sos, x.astype(float))
    y = audio.sosfilt(sos, x)
    assert y.dtype == np.float32
    np.testing.assert_allclose(y, expected, atol=2e-7 * np.abs(expected).max(), rtol=0)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_filter_goes_on_from_scipys_states(axis):
    sos, x = signal.cheby1(3, 1, 0.3, output="sos"), noise(5, 6, 7).astype(float)
    zi = noise(2, *np.take(x, [0, 1], axis).shape).astype(float)
    for ours, theirs in zip(audio.sosfilt(3 * sos, x, axis, zi), signal.sosfilt(sos, x, axis, zi), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12, strict=True)
    y, last = audio.sosfilt(sos, np.take(x, [], axis), axis, zi)
    assert not y.size
    np.testing.assert_array_equal(last, zi)


@pytest.mark.parametrize("case", CASES)
def test_log_mel_is_librosas_or_whispers(case):
    with np.load(RECORDING) as recorded:
        y, expected = audio.log_mel(recorded["clips"], **CASES[case]), recorded[case]
    np.testing.assert_allclose(y, expected, atol=2e-5 if "whisper" in case else 1e-3, rtol=0, strict=True)


def test_a_stated_peak_stands_for_the_clips_own():
    with np.load(RECORDING) as recorded:
        clip, expected = recorded["clips"][0], recorded["whisper"][0]
    y = audio.log_mel(clip, convention="whisper", peak_db=(expected.max() - 1) * 40)
    np.testing.assert_allclose(y, expected, atol=2e-5)


def kaldis(x, sample_frequency=16000, **options):
    settings = knf.FbankOptions()
    frame, mel = settings.frame_opts, settings.mel_opts
    frame.samp_freq, frame.dither, mel.num_bins, settings.energy_floor = sample_frequency, 0, 23, 1
    renamed = {
        "num_mel_bins": "num_bins",
        "frame_length": "frame_length_ms",
        "frame_shift": "frame_shift_ms",
        "preemphasis_coefficient": "preemph_coeff",
    }
    for name, value in options.items():
        name = renamed.get(name, name)
        setattr(next(part for part in (settings, frame, mel) if hasattr(part, name)), name, value)
    online = knf.OnlineFbank(settings)
    online.accept_waveform(sample_frequency, x.tolist())
    online.input_finished()
    rows = [online.get_frame(i) for i in range(online.num_frames_ready)]
    return np.array(rows, np.float32).reshape(-1, mel.num_bins + settings.use_energy)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_mel_bins": 80, "snip_edges": False, "high_freq": -400},
        {"sample_frequency": 22050, "snip_edges": False, "window_type": "hamming", "use_energy": True},
        {"sample_frequency": 8000, "frame_length": 10, "frame_shift": 30, "snip_edges": False, "num_mel_bins": 10},
        {"use_energy": True, "raw_energy": False, "htk_compat": True, "energy_floor": 0, "window_type": "hanning"},
        {"round_to_power_of_two": False, "remove_dc_offset": False, "window_type": "rectangular", "low_freq": 0},
        {"use_power": False, "use_log_fbank": False, "preemphasis_coefficient": 0, "window_type": "blackman"},
    ],
    ids=str,
)
def test_fbank_is_kaldis(options):
    clip = (noise(6001) * 3000 + 500).astype(np.int16)
    clip[2000:3000] = 0
    for length in (0, 1, 79, 80, 150, 399, 400, 559, 560, 6001):
        expected = kaldis(clip[:length], **options)
        np.testing.assert_allclose(audio.fbank(clip[:length], **options), expected, 1e-4, 1e-3, strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: audio.resample(x, 0, 8000), "must be positive"),
        (lambda x: audio.resample(x, math.nan, 8000), "must be positive"),
        (lambda x: audio.resample(x, 44100, 44100 * 2 ** (1 / 12)), "Round the rates"),
        (lambda x: audio.resample(x, 96000, 1), "two steps"),
        (lambda x: audio.resample(x, 2, 1, passband=1), "between 0 and 1"),
        (lambda x: audio.resample(x, 2, 1, axis=1), "no axis 1"),
        (lambda x: audio.resample(x * 1j, 2, 1), "real numbers"),
        (lambda x: audio.sosfilt(x, np.ones((1, 6))), r"\[sections, 6\]"),
        (lambda x: audio.sosfilt(np.zeros(6), x), "a0"),
        (lambda x: audio.sosfilt(np.ones(6), x, zi=np.zeros(2)), r"shape \[1, 2\]"),
        (lambda x: audio.log_mel(x, 44100, convention="whisper"), r"resample\(x, 44100, 16000\)"),
        (lambda x: audio.log_mel(x.astype(np.int16)), "32768"),
        (lambda x: audio.log_mel(x, convention="kaldi"), "'librosa', 'whisper'"),
        (lambda x: audio.log_mel(x, n_fft=256, win_length=400), "at most n_fft"),
        (lambda x: audio.log_mel(x, hop_length=0), "hop_length"),
        (lambda x: audio.fbank(x, dither=1), "dither=0"),
        (lambda x: audio.fbank(x, frame_length=0.025), "too short"),
        (lambda x: audio.fbank(x, 8000, high_freq=7600), "no band"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(rillet.Error, match=message):
        call(noise(1000))
