"""Audio as users have it: compressed, cut short, written to a pipe, or at another rate."""

import io
import os
import struct
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile

from rillet.audio import resample
from rillet.cli.io import containers, mpeg

STREAM = ("stream", "m.onnx", "--along", "T", "--pulse", "64", "--save", "y.npy")
SOUND = np.random.default_rng(0).uniform(-0.5, 0.5, 40_000) * (np.arange(40_000) < 15_000)
SOUND[30_000:] = SOUND[:10_000]
COMMON = ["WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC", "OGG", "MP3"]


@pytest.fixture(autouse=True)
def copying(save_model):
    save_model([("Identity", ["x"], "y")], {"x": ["T"]}, ["y"])


def encoded(kind, rate=16000, **options):
    soundfile.write(file := io.BytesIO(), SOUND, rate, format=kind, **options)
    return file.getvalue()


def streamed(cli, content, *more):
    Path("a").write_bytes(content)
    return cli(*STREAM, "a", *more)


def assert_whole(outcome, expected):
    assert (outcome.status, "warning" in outcome.err) == (0, False)
    np.testing.assert_allclose(np.load("y.npy"), expected, rtol=0, atol=1e-6)


def decoded(content):
    return soundfile.read(io.BytesIO(content))[0]


@pytest.mark.parametrize("kind", [*COMMON, "AVR", "MAT4", "MAT5", "MPC2K", "SDS", "SVX", "VOC"])
def test_a_whole_file_is_read_exactly_and_a_cut_one_is_named(cli, kind):
    content = encoded(kind)
    assert_whole(streamed(cli, content), decoded(content))
    for length in (len(content) * 2 // 3, len(content) - 40):
        assert "cut short" in streamed(cli, content[:length]).err


def test_cuts_between_frames_and_behind_long_headers(cli):
    ogg, mp3, wav = map(encoded, ("OGG", "MP3", "WAV"))
    assert "cut short" in streamed(cli, ogg[: ogg.rindex(b"OggS")]).err
    end = 0
    while end < len(mp3) // 2:
        end += mpeg.frame_size(mp3[end:])
    assert "of the 40,000 frames" in streamed(cli, mp3[:end]).err
    assert "cut short" in streamed(cli, wav[:36] + b"JUNK\1\0\0\0\0\0" * 300 + wav[36:-100]).err


@pytest.mark.parametrize("size", [0xFFFF_FFFF, 0x7FFF_F000, 0x7FFF_EFFC, 0x7FFF_FFFF, 0x8000_0000])
def test_a_wav_that_was_written_to_a_pipe_is_whole(cli, size):
    content = bytearray(encoded("WAV"))
    content[4:8] = content[40:44] = struct.pack("<I", size)
    assert_whole(streamed(cli, content), decoded(encoded("WAV")))


def test_a_flac_of_unknown_length(cli):
    content = bytearray(encoded("FLAC"))
    content[22:26] = bytes(4)
    assert_whole(streamed(cli, content), decoded(encoded("FLAC")))


@pytest.mark.parametrize("tag", [b"", b"ID3\4\0\0\0\0\1\0" + bytes(128)])
def test_an_mp3_that_states_no_length_is_read_to_its_end(cli, tag):
    content = encoded("MP3")
    bare, expected = tag + content[mpeg.frame_size(content) :], decoded(content)
    outcome = streamed(cli, bare)
    assert (outcome.status, "warning" in outcome.err) == (0, False)
    delay = 576 + 529  # LAME's and the decoder's, which only the missing frame tells
    np.testing.assert_allclose(np.load("y.npy")[delay : delay + len(expected)], expected, rtol=0, atol=1e-6)
    assert "cut short" in streamed(cli, bare[:-9]).err


@pytest.mark.parametrize("kind", COMMON)
def test_a_container_on_stdin_is_refused(cli, monkeypatch, kind):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(encoded(kind, 44100))))
    cli(*STREAM, "-").refused("raw PCM", "header")


@pytest.mark.skipif(sys.platform == "win32", reason="it has no /dev/fd")
def test_a_pipe_by_name_is_refused(cli):
    outlet, inlet = os.pipe()
    with os.fdopen(outlet), os.fdopen(inlet):
        cli(*STREAM, f"/dev/fd/{outlet}").refused("is a pipe")


def test_pcm_is_never_taken_for_frames():
    rng = np.random.default_rng(0)
    for first in range(0xE0FF, 0x10000, 0x100):
        for rest in (np.full(4096, first), np.zeros(4096), rng.normal(0, 3, 4096), rng.normal(0, 5000, 4096)):
            assert containers.kind_of(np.r_[first, rest].astype(np.int64).astype("<u2").tobytes()) is None


@pytest.mark.parametrize("text", ["16000", " 16000.0"])
def test_the_models_own_rate_cold_and_warm(cli, monkeypatch, text):
    model = onnx.load("m.onnx")
    onnx.helper.set_model_props(model, {"sample_rate": text})
    onnx.save(model, "m.onnx")
    for _ in range(2):
        outcome = streamed(cli, encoded("WAV", 48000))
        assert "from 48000 to the model's 16000 Hz." in outcome.err
        assert_whole(outcome, resample(decoded(encoded("WAV")), 48000, 16000))
        assert_whole(streamed(cli, encoded("WAV")), decoded(encoded("WAV")))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(bytes(64))))
    for outcome in (streamed(cli, encoded("WAV", 8000), "--rate", "8000"), cli(*STREAM, "-", "--rate", "8000")):
        assert (outcome.status, "sample_rate is 16000" in outcome.err) == (0, True)
