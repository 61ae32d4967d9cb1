"""Write down English speech with Whisper-tiny: python examples/transcribe.py speech.wav

It needs the `hub` and `audio` extras, and `pip install tokenizers`. A long file is taken 30 seconds at a time.
"""

import sys

import numpy as np
import soundfile

import rillet

REPOSITORY, RATE, CHUNK, LONGEST = "Xenova/whisper-tiny", 16000, 30 * 16000, 448
START = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


def decode(decoder, caches, heard, tokens, end):
    """The likeliest token, again and again. The first call also gives the keys and values of what was `heard`."""
    feeds = dict.fromkeys(caches, np.zeros((1, 6, 0, 64), np.float32))
    feeds |= {"encoder_hidden_states": heard, "input_ids": [tokens], "use_cache_branch": [False]}
    while tokens[-1] != end and len(tokens) < LONGEST:
        results = decoder.run(feeds)
        tokens = [*tokens, int(results["logits"][0, -1].argmax())]
        changed = [name for name in caches if ".decoder." in name] if feeds["use_cache_branch"][0] else caches
        feeds |= {name: results[name.replace("past_key_values", "present")] for name in changed}
        feeds |= {"input_ids": [tokens[-1:]], "use_cache_branch": [True]}
    return tokens


def main(path):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    start, end = tokenizer.encode(START, add_special_tokens=False).ids, tokenizer.token_to_id("<|endoftext|>")
    encoder = rillet.load(f"hf://{REPOSITORY}/onnx/encoder_model.onnx", outputs=["last_hidden_state"])
    model = rillet.load(f"hf://{REPOSITORY}/onnx/decoder_model_merged.onnx")
    decoder, caches = model.compile(), [name for name in model.inputs if name.startswith("past_key_values")]

    channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
    audio = rillet.audio.resample(channels.mean(1), rate, RATE)
    for chunk in np.split(audio, range(CHUNK, len(audio), CHUNK)):
        features = rillet.audio.log_mel(np.pad(chunk, (0, CHUNK - len(chunk))), convention="whisper")
        heard = encoder(features[None])["last_hidden_state"]
        print(tokenizer.decode(decode(decoder, caches, heard, start, end)).strip())


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
