"""Photographs, sentences and speech for published networks, where noise would not do.

Each function returns samples, and fresh inputs that share no photograph, sentence or voice with
them.
"""

import io
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from models.samples import Tensors

Inputs = tuple[list[Tensors], list[Tensors]]

SENTENCES = Path(__file__).with_name("sentences.txt").read_text()
CALIBRATION, HELD_OUT = (paragraph.splitlines() for paragraph in SENTENCES.split("\n\n"))

_SIDE = 224
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
_CROPS = 32
_UTTERANCES = 16
_VOICES = ("en-us", "en-gb+f2", "en-gb-scotland+m3"), ("en-029+m7", "en-us+f4", "en-gb-x-rp+m1")


def photographs(folder: Path) -> Inputs:
    """Random crops of the folder's PNG and JPEG files, of which every third is for fresh inputs."""
    from PIL import Image

    files = sorted(file for file in folder.iterdir() if file.suffix in (".png", ".jpg", ".jpeg"))
    images = [Image.open(file).convert("RGB") for file in files]
    images = [image for image in images if min(image.size) >= _SIDE]
    if len(images) < 3:
        raise ValueError(f"{folder} has fewer than three images of {_SIDE} pixels or more")
    random = np.random.default_rng(0)

    def crop(image: Image.Image) -> Tensors:
        side = int(min(image.size) * random.uniform(0.5, 1))
        left, top = (int(random.integers(size - side + 1)) for size in image.size)
        square = image.resize((_SIDE, _SIDE), box=(left, top, left + side, top + side))
        pixels = (np.asarray(square) / 255 - _MEAN) / _DEVIATION
        return {"input": pixels.transpose(2, 0, 1)[None].astype(np.float32)}

    def crops(chosen: list[Image.Image]) -> list[Tensors]:
        return [crop(chosen[number % len(chosen)]) for number in range(_CROPS)]

    return crops([it for k, it in enumerate(images) if k % 3 != 2]), crops(images[2::3])


def sentences(repository: str, names: Sequence[str]) -> Inputs:
    """Those of sentences.txt, one at a time and unpadded. `names` are the network's inputs."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.no_padding()

    def tokens(sentence: str) -> Tensors:
        row = tokenizer.encode(sentence)
        fields = {
            "input_ids": row.ids,
            "attention_mask": row.attention_mask,
            "token_type_ids": row.type_ids,
        }
        return {name: np.array([fields[name]]) for name in names}

    return list(map(tokens, CALIBRATION)), list(map(tokens, HELD_OUT))


def speech() -> Inputs:
    """Whisper's spectrograms of those sentences, as the program espeak-ng reads them aloud."""
    import soundfile
    import soxr
    from transformers import WhisperFeatureExtractor

    extractor = WhisperFeatureExtractor()

    def spoken(text: str, voice: str) -> Tensors:
        command = ["espeak-ng", "--stdout", "-v", voice, text]
        wave = subprocess.run(command, capture_output=True, check=True).stdout
        sound = soxr.resample(*soundfile.read(io.BytesIO(wave)), extractor.sampling_rate)
        features = extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="np")
        return {"input": features.input_features}

    def utterances(lines: list[str], voices: Sequence[str]) -> list[Tensors]:
        texts = (" ".join(lines[first::_UTTERANCES]) for first in range(_UTTERANCES))
        return [spoken(text, voices[k % len(voices)]) for k, text in enumerate(texts)]

    return utterances(CALIBRATION, _VOICES[0]), utterances(HELD_OUT, _VOICES[1])
