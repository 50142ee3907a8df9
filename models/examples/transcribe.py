"""Speech to text with Whisper, 30 seconds at a time.

python -m models.examples.transcribe openai/whisper-tiny speech.wav
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
import torch
import transformers

import smalti
from models import architectures
from models.examples import hub


def decode(
    decoder: smalti.InferenceSession, source: dict[str, Any], prompt: list[int], hidden: list[int]
) -> Iterator[int]:
    """The likeliest token at each step, but for those in `hidden`."""
    decoder.reset_states()
    tokens = prompt
    while True:
        (logits,) = decoder.run(None, {"input_ids": np.array([tokens]), **source})
        logits[0, -1, hidden] = -np.inf
        tokens = [int(logits[0, -1].argmax())]
        yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m models.examples.transcribe",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("model", help="a name on the Hub, or a folder")
    parser.add_argument("audio", type=Path, help="WAV, FLAC, MP3 or Ogg")
    parser.add_argument("--language", help="by default English")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="fp32")
    args = parser.parse_args()
    samples, rate = soundfile.read(args.audio, dtype="float32", always_2d=True)

    def load() -> torch.nn.Module:
        kind = transformers.WhisperForConditionalGeneration
        return kind.from_pretrained(args.model, dtype=torch.float)

    options = {"device": args.device, "precision": args.precision}
    encoder = smalti.InferenceSession(
        hub.exported(args.model, "encoder", lambda: architectures.whisper_source(load())), **options
    )
    decoder = smalti.InferenceSession(
        hub.exported(args.model, "decoder", lambda: architectures.whisper_step(load())),
        state={"past.*": "present.*"},
        **options,
    )
    processor = transformers.WhisperProcessor.from_pretrained(args.model)
    extractor, tokenizer = processor.feature_extractor, processor.tokenizer
    config = transformers.GenerationConfig.from_pretrained(args.model)
    if getattr(config, "is_multilingual", False):
        tokenizer.set_prefix_tokens(args.language or "english", "transcribe")
    prompt = tokenizer.prefix_tokens

    samples = soxr.resample(samples.mean(axis=1), rate, extractor.sampling_rate)
    streamer = transformers.TextStreamer(tokenizer, skip_special_tokens=True)
    for start in range(0, len(samples), extractor.n_samples):
        clip = samples[start : start + extractor.n_samples]
        features = extractor(clip, sampling_rate=extractor.sampling_rate, return_tensors="np")
        # The clip's keys and values are computed once, and stay on the device.
        tensors = encoder.run_dlpack(None, {"input": features.input_features})
        source = {port.name: x for port, x in zip(encoder.get_outputs(), tensors, strict=True)}
        tokens = decode(decoder, source, prompt, config.suppress_tokens)
        for _, token in zip(range(len(prompt), config.max_length), tokens, strict=False):
            if token == tokenizer.eos_token_id:
                break
            streamer.put(np.array([token]))
    streamer.end()


if __name__ == "__main__":
    main()
