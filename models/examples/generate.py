"""Continues a prompt with the likeliest token at each step, and prints the text as it comes.

python -m models.examples.generate HuggingFaceTB/SmolLM2-135M-Instruct "What is a mosaic?"
python -m models.examples.generate openai-community/gpt2 "Glass tiles" --onnx decoder.onnx
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers

import smalti
from models import architectures
from models.examples import hub

# The cache's names in Optimum's and onnxruntime-genai's exports, and in the zoo's.
OPTIMUM_STATE = {"past_key_values.*": "present.*"}
ZOO_STATE = {"past.*": "present.*"}


def greedy(session: smalti.InferenceSession, prompt: list[int]) -> Iterator[int]:
    """The tokens that follow, without end. The session keeps the cache."""
    session.reset_states()
    names = [port.name for port in session.get_inputs()]
    tokens, total = prompt, len(prompt)
    while True:
        inputs = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(total - len(tokens), total)[None],
        }
        (logits,) = session.run(["logits"], {name: inputs[name] for name in names})
        tokens, total = [int(logits[0, -1].argmax())], total + 1
        yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m models.examples.generate",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("model", help="a name on the Hub, or a folder")
    parser.add_argument("prompt")
    parser.add_argument("--onnx", type=Path, help="an export by Optimum or onnxruntime-genai")
    parser.add_argument("--tokens", type=int, default=256, help="the most to generate")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="fp32")
    args = parser.parse_args()

    def load() -> architectures.Signed:
        kind = transformers.AutoModelForCausalLM
        return architectures.language_model_step(
            kind.from_pretrained(args.model, dtype=torch.float)
        )

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    session = smalti.InferenceSession(
        args.onnx or hub.exported(args.model, "decoder", load),
        device=args.device,
        precision=args.precision,
        state=OPTIMUM_STATE if args.onnx else ZOO_STATE,
    )
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": args.prompt}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    else:
        prompt = tokenizer(args.prompt or tokenizer.bos_token)["input_ids"]

    config = transformers.AutoConfig.from_pretrained(args.model)
    positions = getattr(config, "max_position_embeddings", len(prompt) + args.tokens)
    if len(prompt) > positions:
        parser.error(f"the prompt has {len(prompt)} tokens, and the model takes {positions}")

    streamer = transformers.TextStreamer(tokenizer)
    count = min(args.tokens, positions - len(prompt) + 1)
    for token in itertools.islice(greedy(session, prompt), count):
        if token == tokenizer.eos_token_id:
            break
        streamer.put(np.array([token]))
    streamer.end()


if __name__ == "__main__":
    main()
