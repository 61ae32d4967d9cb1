import io
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import soundfile
from onnx import TensorProto

from rillet.audio import resample

TAPS = np.array([0.125, 0.25, 0.25, -0.25, 0.0625], np.float32)
STREAM = ("stream", "m.onnx", "--along", "T")
STEP = ("stream", "m.onnx", "--feedback", "total=before")
COMMAND = (sys.executable, "-m", "rillet", *STREAM)


def signal(frames=20_011, channels=1):
    """Exact in every encoding."""
    return np.random.default_rng(0).integers(-(2**15), 2**15, (frames, channels)) / 2**15


def filtered(x):
    return np.stack([np.correlate(np.pad(channel, 2), TAPS) for channel in x.T], 1)


def written():
    return sorted(path.name for path in Path().iterdir() if path.name != "m.onnx")


@pytest.fixture
def smoothing(save_model):
    """It looks two frames ahead, and takes each channel as one of a batch."""
    save_model([("Conv", ["x", "w"], "y", {"pads": [2, 2]})], {"x": ["B", 1, "T"]}, ["y"], {"w": TAPS[None, None]})


@pytest.fixture
def accumulator(save_model):
    """Streamed by hand, four samples a step."""
    nodes = [("Add", ["x", "before"], "total"), ("Mul", ["total", "gain"], "y")]
    nodes += [("ReduceMax", ["y"], "peak", {"keepdims": 0})]
    save_model(nodes, {"x": [1, 4], "before": [1, 4], "gain": []}, ["y", "peak", "total"])


@pytest.fixture
def pipe(monkeypatch):
    def feed(content):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))

    return feed


@pytest.mark.parametrize(
    ("name", "subtype", "channels", "error"),
    [
        ("a.wav", "PCM_16", 1, 2**-16),
        ("my take.WAV", "PCM_24", 2, 2**-24),
        ("a.wav", "PCM_32", 1, 1e-7),
        ("a.wav", "FLOAT", 3, 1e-7),
        ("a.FLAC", "PCM_16", 2, 2**-16),
        ("a=é.flac", "PCM_24", 1, 2**-24),
    ],
)
def test_audio_comes_back_in_its_own_format(cli, smoothing, name, subtype, channels, error):
    x = signal(channels=channels)
    soundfile.write(name, x, 8000, subtype)
    outcome = cli(*STREAM, name, "--save", f"new {name}", "--rate", "8000", "--channels", str(channels))
    assert (outcome.status, outcome.rows[1]) == (0, ["y", "20011", "2", "(250.00", "us)"])
    assert "20011 pulses (2.50 s)" in outcome.out
    y, rate = soundfile.read(f"new {name}", always_2d=True)
    assert (rate, soundfile.info(f"new {name}").subtype) == (8000, subtype)
    np.testing.assert_allclose(y, filtered(x), rtol=0, atol=error)


def test_the_real_time_factor_is_time_spent_over_time_heard(cli, smoothing, monkeypatch):
    ticks = iter(range(100))
    monkeypatch.setattr("rillet.cli.commands.stream.time", type("Clock", (), {"perf_counter": lambda: next(ticks)}))
    np.save("x.npy", np.ones((1, 1, 800)))
    assert cli(*STREAM, "x.npy", "--rate", "100").rows[-1][-1] == "0.25"  # a push and a flush, in 8 s
    assert "unknown without --rate" in cli(*STREAM, "x.npy").out


def test_arrays_with_a_steady_input_and_two_outputs(cli, save_model):
    nodes = [("Conv", ["x", "w"], "y", {"pads": [2, 2]}), ("Mul", ["x", "gain"], "z")]
    save_model(nodes, {"x": [1, 1, "T"], "gain": []}, ["y", "z"], {"w": TAPS[None, None]})
    x = signal()
    np.savez("in.npz", x=x.T[None], gain=3.0)
    assert cli(*STREAM, "in.npz", "--pulse", "7", "--save", "out.NPZ").status == 0
    with np.load("out.NPZ") as saved:
        np.testing.assert_allclose(saved["y"][0].T, filtered(x), atol=1e-6)
        np.testing.assert_array_equal(saved["z"][0].T, 3 * x)
    cli(*STREAM, "in.npz", "--save", "out.wav").refused("--output")
    soundfile.write("a.wav", x, 8000)
    cli(*STREAM, "x=a.wav").refused('"gain"')
    cli(*STREAM, "x=a.wav", "gain=a.wav").refused("cannot take audio")


def test_the_saved_rate_follows_the_models(cli, save_model):
    weights = {"w": np.ones((1, 1, 3), np.float32)}
    save_model([("ConvTranspose", ["x", "w"], "y", {"strides": [3]})], {"x": [1, 1, "T"]}, ["y"], weights)
    x = signal(100)
    soundfile.write("a.wav", x, 16000, "FLOAT")
    np.save("a.npy", x.T[None])
    for feed in (["a.wav"], ["a.npy", "--rate", "48000", "--pcm", "s24"]):
        assert cli(*STREAM, *feed, "--save", "b.flac").status == 0
        assert (soundfile.info("b.flac").samplerate, soundfile.info("b.flac").subtype) == (48000, "PCM_24")
        np.testing.assert_array_equal(soundfile.read("b.flac")[0], x.repeat(3))


def test_int16_models_get_integers(cli, save_model):
    save_model([("Neg", ["x"], "y")], {"x": (TensorProto.INT16, ["T", 2])}, ["y"])
    soundfile.write("a.wav", np.array([[1, -32767], [5, 0]], np.int16), 8000)
    assert cli(*STREAM, "a.wav", "--save", "b.wav").status == 0
    assert soundfile.read("b.wav", dtype="int16")[0].tolist() == [[-1, 32767], [-5, 0]]


def test_loud_samples_are_clipped_aloud_and_nan_is_refused(cli, save_model):
    save_model([("Neg", ["x"], "y")], {"x": ["T"]}, ["y"])
    np.save("x.npy", [2, -0.5, -np.inf])
    assert "2 samples" in cli(*STREAM, "x.npy", "--rate", "8000", "--save", "y.wav").err
    np.save("x.npy", [0] * 30_000 + [np.nan])
    cli(*STREAM, "x.npy", "--rate", "8000", "--save", "y.wav").refused("NaN")
    assert soundfile.read("y.wav", dtype="int16")[0].tolist() == [-32768, 16384, 32767]
    assert written() == ["x.npy", "y.wav"]


def test_two_recordings_must_keep_step(cli, save_model):
    save_model([("Sub", ["mic", "echo"], "y")], {"mic": ["T"], "echo": ["T"]}, ["y"])
    for name, frames, rate in (("a.wav", 100, 8000), ("fast.wav", 100, 16000), ("long.wav", 101, 8000)):
        soundfile.write(name, signal(frames), rate)
    cli(*STREAM, "mic=a.wav", "echo=fast.wav").refused("sample rates")
    cli(*STREAM, "mic=a.wav", "echo=long.wav", "--save", "y.wav").refused("101 frames")
    assert "y.wav" not in written()


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("a.wav --stdin-rate 16000", "states its own rate"),
        ("a.wav --channels 3", "has 2 channels"),
        ("a.wav --input x=3,1,T", "has 2 channels"),
        ("empty.wav --rate 16000 --channels 1 --save y.wav", "is empty"),
        ("a.wav --save y.mp4", "must end in"),
        ("a.wav --save nowhere/y.wav", "no folder"),
        ("a.wav --feedback y=x", "Keep one"),
        ("a.npy --save y.wav", "--rate"),
        ("a.npy --save y.wav --rate 8000 --channels 2", "--channels is 2"),
        ("flat.npy", "shape [9]"),
        ("empty.wav --save y.wav", "is empty"),
        ("short.flac --save y.wav", "cut short"),
        ("m.onnx", "Give an audio"),
        ("missing.wav", "No such file"),
        ("", 'no array was fed for "x"'),
    ],
)
def test_mistakes_are_named_and_write_nothing(cli, smoothing, arguments, phrase):
    soundfile.write("a.wav", signal(9, 2), 8000)
    soundfile.write("empty.wav", signal(0), 8000)
    soundfile.write("short.flac", signal(), 8000)
    os.truncate("short.flac", 30_000)
    np.save("a.npy", np.zeros((1, 1, 9)))
    np.save("flat.npy", np.zeros(9))
    before = written()
    cli(*STREAM, *arguments.split()).refused(phrase)
    assert written() == before


def test_a_whole_clip_model_is_never_cut_into_blocks(cli, smoothing):
    cli("stream", "m.onnx").refused("--along T")
    cli("stream", "m.onnx", "--pulse", "4").refused("needs --along")


def test_audio_files_need_their_extra(cli, smoothing, monkeypatch):
    soundfile.write("a.wav", signal(9), 8000)
    monkeypatch.setitem(sys.modules, "soundfile", None)
    cli(*STREAM, "a.wav").refused('pip install ".[audio]"')


@pytest.mark.parametrize("name", ["y.wav", "y.flac"])
@pytest.mark.parametrize("room", [20_000, -100])
def test_a_full_disk_leaves_no_file(cli, smoothing, name, room):
    soundfile.write("a.wav", signal(), 8000)
    assert cli(*STREAM, "a.wav", "--save", name).status == 0
    room %= Path(name).stat().st_size
    Path(name).unlink()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        outcome = cli(*STREAM, "a.wav", "--save", name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    outcome.refused("cannot write")
    assert written() == ["a.wav"]


@pytest.mark.parametrize(
    ("pcm", "subtype"), [("s16", "PCM_16"), ("s24", "PCM_24"), ("s32", "PCM_32"), ("f32", "FLOAT")]
)
def test_raw_pcm_is_read_and_written_as_libsndfile_does(cli, save_model, pipe, monkeypatch, pcm, subtype):
    def raw(x):
        soundfile.write(file := io.BytesIO(), x, 8000, subtype, "LITTLE", "RAW")
        return file.getvalue()

    save_model([("Mul", ["x", "w"], "y")], {"x": [2, "T"]}, ["y"], {"w": np.array([[1], [0]], np.float32)})
    x = signal(channels=2)
    pipe(raw(x))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(out := io.BytesIO()))
    outcome = cli(*STREAM, "-", "--save", "-", "--pcm", pcm, "--channels", "2", "--pulse", "3", "--rate", "8000")
    assert out.getvalue() == raw(x * [1, 0])
    assert "Real-time factor" in outcome.err


@pytest.mark.parametrize(("content", "phrase"), [(b"RIFF" + bytes(40), "header"), (bytes(7), "within a frame")])
def test_stdin_that_is_not_raw_pcm(cli, smoothing, pipe, content, phrase):
    pipe(content)
    cli(*STREAM, "-").refused(phrase)


def test_a_pipe_is_answered_before_it_ends_and_may_be_closed(cli, smoothing):
    x = signal(10).astype("<f4")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "-", "--save", "-", "--pcm", "f32"], **pipes) as child:
        child.stdin.write(x.tobytes()[:-1])
        child.stdin.flush()
        np.testing.assert_allclose(np.frombuffer(child.stdout.read(28), "<f4"), filtered(x)[:7, 0], atol=1e-6)
        child.stdout.close()
        child.stdin.write(b"\0")
        child.stdin.close()
        assert b"Error" not in child.stderr.read()


def there_and_back(function, x, rate):
    """What a model for 16 kHz makes of audio at another rate."""
    return resample(function(resample(x, rate, 16000, axis=0)), 16000, rate, axis=0)[: len(x)]


@pytest.mark.parametrize(("rate", "frames"), [(44100, 1), (44100, 30_001), (8000, 999)])
@pytest.mark.parametrize("mono", ["--input x=1,1,T", "--channels 1"])
def test_stereo_at_another_rate_comes_back_as_it_went(cli, smoothing, rate, frames, mono):
    x = signal(frames, 2)
    soundfile.write("a.wav", x, rate, "FLOAT")
    outcome = cli(*STREAM, "a.wav", "--rate", "16000", "--save", "b.wav", *mono.split())
    assert f"from {rate} to the model's 16000 Hz, and the output back" in outcome.err
    assert "each of the 2 channels" in outcome.err
    y, saved_rate = soundfile.read("b.wav")
    assert (saved_rate, y.shape) == (rate, x.shape)
    np.testing.assert_allclose(y, there_and_back(filtered, x, rate), atol=2e-6)


def test_an_output_at_a_rate_of_its_own_keeps_it(cli, save_model):
    weights = {"w": np.ones((1, 1, 3), np.float32)}
    save_model([("ConvTranspose", ["x", "w"], "y", {"strides": [3]})], {"x": [1, 1, "T"]}, ["y"], weights)
    soundfile.write("a.wav", x := signal(999, 2), 44100, "FLOAT")
    assert "back" not in cli(*STREAM, "a.wav", "--rate", "16000", "--save", "b.wav").err
    y, rate = soundfile.read("b.wav")
    assert rate == 48000
    np.testing.assert_allclose(y, resample(x, 44100, 16000, axis=0).repeat(3, 0), atol=2e-6)


def test_the_channels_share_a_mono_feed_and_are_stacked_in_arrays(cli, save_model):
    save_model([("Sub", ["mic", "echo"], "y")], {"mic": ["T"], "echo": ["T"]}, ["y"])
    for channels in (1, 2, 3):
        soundfile.write(f"{channels}.wav", signal(50, channels), 8000)
    assert cli(*STREAM, "mic=2.wav", "echo=1.wav", "--save", "y.npy").status == 0
    np.testing.assert_array_equal(np.load("y.npy"), (signal(50, 2) - signal(50, 1)).T)
    cli(*STREAM, "mic=2.wav", "echo=3.wav").refused('"2.wav" has 2 channels and "3.wav" has 3')


def test_a_resampled_pipe_that_trickles_gives_whole_steps(cli, accumulator, monkeypatch):
    class Trickle(io.BytesIO):
        def read1(self, size):
            answered.append(len(out.getvalue()))
            return super().read1(min(size, 1001))

    def accumulated(x):
        return np.pad(x, [(0, -len(x) % 4), (0, 0)]).reshape(-1, 4, 2).cumsum(0).reshape(-1, 2)[: len(x)] / 16

    x, answered = signal(5003, 2), []
    np.save("gain.npy", 1 / 16)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Trickle(x.astype("<f4").tobytes())))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(out := io.BytesIO()))
    arguments = "x=- gain=gain.npy --output y --output total --save - --pcm f32 --channels 2 --stdin-rate 44100"
    assert cli(*STEP, *arguments.split(), "--rate", "16000").status == 0
    y = np.frombuffer(out.getvalue(), "<f4").reshape(-1, 2)
    np.testing.assert_allclose(y, there_and_back(accumulated, x, 44100), atol=1e-5)
    assert y.nbytes - answered[-1] <= 3 * 441 * 8  # all but 30 ms was out before the input ended


def test_a_terminal_gets_a_bar(cli, smoothing, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    np.save("x.npy", np.ones((1, 1, 9)))
    assert "100%" in cli(*STREAM, "x.npy").err


def test_a_converted_model_streams_here_and_in_onnxruntime(cli, smoothing):
    outcome = cli("convert", "m.onnx", "p 1.ONNX", "--along", "T", "--pulse", "4", "--input", "x=1,1,T")
    assert 'Pulsed along T, 4 at a time. Frames of delay: 2 of "y".' in outcome.out
    x = signal(50)
    np.save("x.npy", x.T[None])
    for along in ([], ["--along", "T"]):
        assert cli("stream", "p 1.ONNX", "x.npy", "--save", "y.npy", *along).status == 0
        np.testing.assert_allclose(np.load("y.npy")[0].T, filtered(x), atol=1e-6)
    cli("stream", "p 1.ONNX", "x.npy", "--pulse", "8").refused("pulsed already")

    session = onnxruntime.InferenceSession(Path("p 1.ONNX").read_bytes())
    state = {i.name: np.zeros(i.shape, np.int64 if "int64" in i.type else np.float32) for i in session.get_inputs()}
    (y,) = session.run(["y"], state | {"x": x.T[None, :, :4].astype(np.float32)})
    np.testing.assert_allclose(y[0, 0, 2:], filtered(x)[:2, 0], atol=1e-6)


def test_convert_without_pulsing(cli, smoothing):
    assert cli("convert", "m.onnx", "n.onnx").status == 0
    x = signal(9).astype(np.float32)
    (y,) = onnxruntime.InferenceSession("n.onnx").run(None, {"x": x.T[None]})
    np.testing.assert_allclose(y[0].T, filtered(x), atol=1e-6)
    cli("convert", "m.onnx", "n.txt").refused(".onnx")
    cli("convert", "m.onnx", "o.onnx", "--along", "S").refused("no input has that size")
    assert written() == ["n.onnx"]


def test_a_model_streamed_by_hand(cli, accumulator):
    x = signal(10)[:, 0]
    steps = np.pad(x, (0, 2)).reshape(3, 1, 4)
    expected = steps.cumsum(0) / 4
    np.save("gain.npy", 0.25)
    np.save("long.npy", x[None])
    np.save("stacked.npy", steps)
    soundfile.write("a.wav", x, 8000, "FLOAT")

    assert cli(*STEP, "x=long.npy", "gain=gain.npy", "--save", "out.npz").status == 0
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal(saved["y"], expected.reshape(1, 12)[:, :10])
        np.testing.assert_array_equal(saved["peak"], expected.max((1, 2)))
    one = ("--output", "y", "--output", "total")
    assert cli(*STEP, *one, "x=a.wav", "gain=gain.npy", "--save", "b.wav").status == 0
    np.testing.assert_array_equal(soundfile.read("b.wav")[0], expected.ravel()[:10])
    assert cli("convert", "m.onnx", "kept.onnx", *STEP[2:], *one).status == 0
    assert cli("stream", "kept.onnx", "x=stacked.npy", "gain=gain.npy", "--save", "y.npy").status == 0
    np.testing.assert_array_equal(np.load("y.npy"), expected)


def test_a_step_must_have_a_size(cli, accumulator):
    np.savez("in.npz", x=np.ones((1, 8)), gain=1.0)
    np.savez("wide.npz", x=np.ones((2, 8)), gain=1.0)
    soundfile.write("a.wav", signal(8), 8000)
    cli(*STEP, "in.npz", "--input", "x=1,N").refused("--input")
    cli(*STEP, "x=a.wav", "--input", "x=1,N").refused("how many samples")
    cli(*STEP, "wide.npz").refused("only time may differ")
