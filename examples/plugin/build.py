"""Build an amp model as an LV2 plug-in: python examples/plugin/build.py amp.onnx

The model takes one channel of audio and gives one. The build needs CMake, a C++ compiler and LV2's headers.
"""

import argparse
import subprocess
from pathlib import Path

import rillet

HERE = Path(__file__).resolve().parent
BLOCK = 256
"""The most samples that the model takes at once. The host's blocks may have any size."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--along", default="T", help="the symbol of the time axis")
    parser.add_argument("--rate", type=int, default=48000, help="the sample rate that the model was trained at")
    parser.add_argument("--target", default="host", help="to ship it, choose one with +dispatch")
    parser.add_argument("--folder", type=Path, default=HERE / "build")
    options = parser.parse_args()

    folder = options.folder.resolve()
    pulsed = rillet.load(options.model).pulse(options.along, up_to=BLOCK)
    tensors = [*pulsed.inputs.values(), *pulsed.outputs.values()]
    if len(tensors) != 2 or any(x.dtype != "float32" or sum(n != 1 for n in x.shape) > 1 for x in tensors):
        parser.error("the model must have one input and one output, each a single channel of float32.")
    pulsed.export(folder / "amp", name="amp", target=options.target)
    settings = f"-Damp_DIR={folder / 'amp'}", f"-DAMP_RATE={options.rate}", "-DCMAKE_BUILD_TYPE=Release"
    subprocess.run(["cmake", "-S", HERE, "-B", folder, *settings], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    print(f'Play a file with: LV2_PATH="{folder / "lv2"}" lv2apply -i in.wav -o out.wav urn:rillet:examples:amp')


if __name__ == "__main__":
    main()
