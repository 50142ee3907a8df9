"""Quantizes MiniLM on the first paragraph of sentences.txt, and checks it on the second.

python -m models.embedding_accuracy [int8] [fp8] [int4]
"""

import argparse
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from models import reference, zoo
from models.command import DEFAULT_BINARY
from models.real_inputs import CALIBRATION, HELD_OUT
from models.samples import Tensors


@dataclass(frozen=True)
class Accuracy:
    """The cosine of each sentence's embedding with the original model's under ONNX Runtime."""

    megabytes: float
    in_smalti: list[float]
    in_onnx_runtime: list[float]


def _tokens(sentences: list[str]) -> Tensors:
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([row.ids for row in rows]),
        "attention_mask": np.array([row.attention_mask for row in rows]),
        "token_type_ids": np.array([row.type_ids for row in rows]),
    }


def _save(inputs: Tensors, folder: Path) -> None:
    folder.mkdir(parents=True)
    for name, array in inputs.items():
        np.save(folder / name, array)


def measure(kind: str, binary: Path = DEFAULT_BINARY) -> Accuracy:
    original = zoo.fetch("all-MiniLM-L6-v2") / "model.onnx"
    inputs = _tokens(HELD_OUT)

    def embeddings(outputs: Tensors) -> np.ndarray:
        pooled = (outputs["last_hidden_state"] * inputs["attention_mask"][..., None]).sum(1)
        return np.asarray(pooled / np.linalg.norm(pooled, axis=1, keepdims=True))

    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        _save(_tokens(CALIBRATION), work / "samples/0")
        _save(inputs, work / "inputs")
        quantized = work / "quantized.onnx"
        given = [f"--input={name}={work}/inputs/{name}.npy" for name in inputs]
        for command in (
            [
                "quantize",
                str(original),
                "--to",
                kind,
                f"--samples={work}/samples",
                f"-o{quantized}",
            ],
            ["run", str(quantized), *given, f"-o{work}/out"],
        ):
            subprocess.run([binary, *command], check=True, stdout=subprocess.DEVNULL)
        ours = {file.stem: np.load(file) for file in (work / "out").iterdir()}
        expected, theirs = (
            reference.run(reference.open_session(path), inputs) for path in (original, quantized)
        )
        cosines = ((embeddings(x) * embeddings(expected)).sum(1).tolist() for x in (ours, theirs))
        return Accuracy(quantized.stat().st_size / 1e6, *cosines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kinds", nargs="*", default=["int8", "fp8", "int4"], metavar="TYPE")
    print("| Type | File | Smalti: mean, lowest | ONNX Runtime: mean, lowest |\n|---|---|---|---|")
    for kind in parser.parse_args().kinds:
        found = measure(kind)
        cells = (
            f"{np.mean(x):.4f}, {min(x):.4f}" for x in (found.in_smalti, found.in_onnx_runtime)
        )
        print(f"| {kind} | {found.megabytes:.1f} MB | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
