"""examples/browser, and the AudioWorklet of docs/guide/deploying.md, in headless Chromium."""

import io
import os
import re
import runpy
import shutil
import signal
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import soundfile
from toolchains import DRIVERS, require

import rillet

ROOT = Path(__file__).parents[2]
_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),  # it does not start as root otherwise
]


def visit(folder):
    """What visit.html sends, by name."""
    sent, has_ended = {}, threading.Event()

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            sent[self.path[1:]] = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(204)
            self.end_headers()
            if "end" in sent:
                has_ended.set()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = f"http://127.0.0.1:{server.server_port}/visit.html"
        command = ["chromium", *_FLAGS, f"--user-data-dir={folder / 'profile'}", page]
        with subprocess.Popen(command, start_new_session=True) as browser:
            try:
                assert has_ended.wait(120), f"the page sent only {list(sent)}"
            finally:
                os.killpg(browser.pid, signal.SIGKILL)
                server.shutdown()
    return sent


@pytest.fixture(scope="module")
def visited(tmp_path_factory):
    require("chromium")
    folder, rng = tmp_path_factory.mktemp("site"), np.random.default_rng(0)
    shutil.copytree(ROOT / "examples/browser", folder / "browser", ignore=shutil.ignore_patterns("build"))
    for file in (ROOT / "examples/denoise.py", DRIVERS / "visit.html"):
        shutil.copy(file, folder)
    into, out_of = rng.standard_normal((2, 161, 7000), np.float32) / 100
    gains = rillet.trace(
        lambda power: {"gains": 1 / (1 + np.exp(np.tanh(power @ into) @ out_of.T))}, {"power": "B,T,161,f32"}
    )
    gains.save(folder / "gains.onnx")
    runpy.run_path(str(folder / "browser/build.py"))["main"](folder / "gains.onnx")
    # Chromium's main thread instantiates a module of over 8 MB only asynchronously, and real denoisers are that large.
    assert (folder / "browser/build/denoiser.wasm").stat().st_size > 8 << 20
    blocks = re.findall(r"```js\n(.*?)```", (ROOT / "docs/guide/deploying.md").read_text(), re.DOTALL)
    (folder / "browser/build/processor.mjs").write_text(next(code for code in blocks if "registerProcessor" in code))

    soundfile.write(folder / "noisy.wav", rng.uniform(-0.3, 0.3, (4321, 2)), 16000, "FLOAT")
    noisy = soundfile.read(folder / "noisy.wav", dtype="float32")[0].T
    denoiser = runpy.run_path(str(folder / "denoise.py"))["denoiser"](folder / "gains.onnx")
    sent = visit(folder)
    assert sent["end"].startswith(b"Denoised 0.3 s")
    return sent, denoiser.recipe.evaluate({"noisy": noisy})["clean"], denoiser.pulse("T")


def test_the_page_denoises_a_chosen_file(visited):
    sent, wanted, _ = visited
    clean, rate = soundfile.read(io.BytesIO(sent["clean"]))
    assert rate == 16000
    np.testing.assert_allclose(clean.T, wanted, rtol=0, atol=2**-15)


def test_the_page_names_a_file_that_is_no_audio(visited):
    assert visited[0]["complaint"].startswith(b'Cannot denoise "<b>notes</b>.wav"')


def test_the_wrapper_runs_in_an_audio_worklet(visited):
    sent, wanted, pulsed = visited
    heard = np.frombuffer(sent["worklet"], np.float32)[pulsed.pulse_size + pulsed.delays["clean"] :]
    np.testing.assert_allclose(heard, wanted[0, : heard.size], rtol=0, atol=1e-5)
