"""Times the wait for a first answer, and for requests of new sizes, beside ONNX Runtime's.

    python -m models.benchmark.startup                every case
    python -m models.benchmark.startup piper yolo --requests 20

A start is from the import of the engine to its first answer. Exits with 1 if that answer is wrong.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from models import catalog, exporters, reference, zoo
from models.samples import Tensors

Request = list[Tensors]
Random = np.random.Generator


@dataclass(frozen=True)
class Case:
    fetch: Callable[[], Path]
    draw: Callable[[Random], Request]
    tolerance: float = 1e-3
    past: str = ""  # How the names of its KV cache start
    detects: bool = False


def detector(name: str) -> Path:
    path = catalog.CACHE / "benchmark" / f"{name}.onnx"
    if not path.exists():
        from models import detectors  # needs PyTorch

        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(detectors.export(name), path)
    return path


def image(random: Random, *batch: int, multiple: int = 1) -> Request:
    sides = random.integers(256, 641, 2) // multiple * multiple
    return [{"image": random.random((*batch, 3, *sides), np.float32)}]


def sentence(random: Random) -> Request:
    length = int(random.integers(10, 120))
    phonemes, scales = random.integers(14, 130, (1, length)), np.array([0, 1, 0], np.float32)
    return [{"input": phonemes, "input_lengths": np.array([length]), "scales": scales}]


def passages(random: Random) -> Request:
    ids = random.integers(1000, 30000, (random.integers(1, 9), random.integers(4, 200)))
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}]


def empty_cache(past: str, layers: int, heads: int) -> Tensors:
    empty = np.zeros((1, heads, 0, 64), np.float32)
    return {f"{past}.{n}.{it}": empty for n in range(layers) for it in ("key", "value")}


SOUND = np.random.default_rng(0).standard_normal((1, 6, 1500, 64), np.float32)


def transcript(random: Random) -> Request:
    source = dict.fromkeys(empty_cache("source", 4, 6), SOUND)
    lengths = [int(random.integers(2, 40))] + [1] * int(random.integers(1, 6))
    feeds = [{"input_ids": random.integers(1000, 30000, (1, it))} | source for it in lengths]
    return [feeds[0] | empty_cache("past", 4, 6), *feeds[1:]]


def reply(random: Random) -> Request:
    """A prompt, and the step that gives the second token."""
    length = int(random.integers(4, 100))
    first, second = (
        {
            "input_ids": random.integers(1000, 30000, (1, new)),
            "attention_mask": np.ones((1, total), np.int64),
        }
        for new, total in ((length, length), (1, length + 1))
    )
    return [first | empty_cache("past_key_values", 30, 3), second]


CASES = {
    "yolo": Case(lambda: detector("yolo"), lambda it: image(it, 1, multiple=32), detects=True),
    "faster_rcnn": Case(lambda: detector("faster_rcnn"), image, detects=True),
    "piper": Case(lambda: zoo.fetch("piper") / "model.onnx", sentence, 1e-2),
    "whisper": Case(lambda: zoo.fetch("whisper_decoder") / "model.onnx", transcript, past="past"),
    "minilm_int8": Case(
        lambda: Path(zoo.download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")),
        passages,
        0.25,  # It quantises dynamically: ONNX Runtime, with and without fusions, differs by 0.12
    ),
    "smollm2_int4": Case(
        lambda: exporters.fetch("genai", "smollm2", "int4") / "model.onnx",
        reply,
        past="past_key_values",
    ),
}


@dataclass(frozen=True)
class Result:
    answer: list[Any]
    start: float
    first_round: list[float]
    steady: list[float]


def run(engine: str, case: Case, requests: list[Request], folder: Path, threads: int) -> Result:
    """`folder` is also the cache."""
    given, wanted = folder / "requests.pickle", folder / "results.pickle"
    given.write_bytes(pickle.dumps(requests))
    worker = Path(__file__).with_name("startup_worker.py")
    command = [sys.executable, worker, engine, case.fetch(), given, wanted, str(threads), case.past]
    subprocess.run(
        list(map(str, command)), env=os.environ | {"SMALTI_CACHE_DIR": str(folder)}, check=True
    )
    answer, ((start,), first_round, steady) = pickle.loads(wanted.read_bytes())
    return Result(answer, start, first_round, steady)


def error_of(case: Case, actual: list[Any], expected: list[Any]) -> float:
    if case.detects:  # Near ties may be in another order, so the numbers are compared sorted
        actual, expected = ([np.sort(it, None) for it in each] for each in (actual, expected))
    return max(reference.relative_l2(*pair) for pair in zip(actual, expected, strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m models.benchmark.startup",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--requests", type=int, default=200, help="after the first")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case named {', '.join(sorted(unknown))}")

    print(
        "| Case | ONNX Runtime's start, s | Empty cache | Warm cache | ONNX Runtime's requests, s "
        "| Smalti's | Once compiled | Stalls | Longest, s | Error |"
    )
    print("|---|" + "--:|" * 9)
    failed = False
    for name in args.cases:
        case, random = CASES[name], np.random.default_rng(0)
        requests = [case.draw(random) for _ in range(args.requests + 1)]
        with tempfile.TemporaryDirectory() as folder:
            peer, cold, warm = (
                run(engine, case, some, Path(folder), args.threads)
                for engine, some in (
                    ("onnxruntime", requests),
                    ("smalti", requests),
                    ("smalti", requests[:1]),
                )
            )
        error = max(error_of(case, it.answer, peer.answer) for it in (cold, warm))
        failed |= not error <= case.tolerance
        pairs = zip(cold.first_round, cold.steady, strict=True)
        stalls = sum(first > 3 * steady + 0.02 for first, steady in pairs)
        print(
            f"| {name} | {peer.start:.2f} | {cold.start:.2f} | {warm.start:.2f} "
            f"| {sum(peer.first_round):.1f} | {sum(cold.first_round):.1f} | {sum(cold.steady):.1f} "
            f"| {stalls} | {max(cold.first_round, default=0):.2f} | {error:.0e} |",
            flush=True,
        )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
