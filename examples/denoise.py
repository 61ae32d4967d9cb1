"""Remove noise from speech as it arrives: python examples/denoise.py nsnet2.onnx noisy.wav clean.wav"""

import sys

import numpy as np
import soundfile

import rillet

RATE, SIZE, HOP = 16000, 320, 160
WINDOW = np.sqrt(np.hanning(SIZE + 1)[:-1])


def denoiser(path, rate=RATE):
    """The STFT, NSNet2 and the inverse STFT as one model, from waveform to waveform at this sample rate."""
    nsnet2 = rillet.load(path)

    def denoise(noisy):
        speech = rillet.audio.resample(noisy, rate, RATE)
        spectrum = rillet.stft(np.pad(speech, [(0, 0), (HOP, SIZE)]), WINDOW, HOP)  # two frames for every sample
        (gains,) = nsnet2(np.log10(np.maximum(spectrum.real**2 + spectrum.imag**2, 1e-12))).values()
        clean = rillet.istft(spectrum * gains, WINDOW, HOP)[:, HOP : HOP + speech.shape[1]]
        return {"clean": rillet.audio.resample(clean, RATE, rate)[:, : noisy.shape[1]]}

    return rillet.trace(denoise, {"noisy": "channels,T,f32"})


def main(model, noisy, clean):
    audio, rate = soundfile.read(noisy, dtype="float32", always_2d=True)
    if not len(audio):
        sys.exit(f"{noisy} is empty.")
    stream = denoiser(model, rate).pulse("T").compile().stream()
    pieces = [stream.push({"noisy": audio[start : start + HOP].T}) for start in range(0, len(audio), HOP)]
    soundfile.write(clean, np.hstack([piece["clean"] for piece in [*pieces, stream.flush()]]).T, rate)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
