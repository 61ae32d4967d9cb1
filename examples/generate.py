"""Answer a question: python examples/generate.py model.onnx tokenizer.json "Why is the sky blue?"

The model takes `input_ids`, `attention_mask` and `past_key_values.*`, as onnxruntime-genai's builder writes it. The
prompt is in ChatML, which SmolLM2 and Qwen use. It needs `pip install tokenizers`.
"""

import sys

import numpy as np

import rillet

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
LONGEST = 512


def generate(stream, prompt):
    """The likeliest token, again and again. The stream keeps the keys and values of all before it."""
    new, length = prompt, 0
    while (length := length + len(new)) <= LONGEST:
        logits = stream.step({"input_ids": [new], "attention_mask": np.ones((1, length), np.int64)})["logits"]
        new = [int(logits[0, -1].argmax())]
        yield new[0]


def main(model, vocabulary, question):
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

    tokenizer, decoder = Tokenizer.from_file(vocabulary), DecodeStream(skip_special_tokens=True)
    stream = rillet.load(model).feedback({"present.*": "past_key_values.*"}).compile().stream()
    for token in generate(stream, tokenizer.encode(CHAT.format(question)).ids):
        if token == tokenizer.token_to_id("<|im_end|>"):
            break
        print(decoder.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
