"""Times programs that are linked with libsmalti-runtime alone, beside ONNX Runtime.

    python -m models.benchmark.shipped                                   every case, on the CPU
    python -m models.benchmark.shipped resnet18 minilm --device cuda     ONNX Runtime is on the CPU
    python -m models.benchmark.shipped --flags=--compact

Each case builds an engine, and new processes then answer a few requests with it. Smalti's time is
from the start of the process to its first answer, and its memory is the process's peak; see
shipped_peer.py for ONNX Runtime's. Both are medians. Exits with 1 if an answer is wrong, or if its
bits are not those of libsmalti.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from models import catalog, reference, zoo
from models.command import DEFAULT_BINARY
from models.samples import Tensors

RANDOM = np.random.default_rng(0)


def speech() -> list[Tensors]:
    signal = np.sin(np.arange(50 * 576) ** 1.2 / 40, dtype=np.float32).reshape(50, 1, 576)
    rest = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    return [{"input": chunk, **rest} for chunk in signal]


def images() -> list[Tensors]:
    return [{"input": RANDOM.standard_normal((1, 3, 224, 224), np.float32)} for _ in range(5)]


def sentences() -> list[Tensors]:
    tokens = [RANDOM.integers(1000, 30000, (1, it)) for it in (24, 1, 3, 7, 60, 129, 300, 512)]
    return [
        {"input_ids": it, "attention_mask": np.ones_like(it), "token_type_ids": np.zeros_like(it)}
        for it in tokens
    ]


@dataclass(frozen=True)
class Case:
    network: str
    flags: str  # For `smalti build`
    requests: Callable[[], list[Tensors]]


CASES = {
    "silero": Case(
        "silero_vad",
        "--pin sr=16000 --state state=stateN --shape input=1x576 --shape state=2x1x128",
        speech,
    ),
    "resnet18": Case("resnet18", "--shape input=1x3x224x224", images),
    "minilm": Case("all-MiniLM-L6-v2", "", sentences),
}


def call(*words: object) -> list[str]:
    return subprocess.check_output([str(word) for word in words], text=True).split()


def write_requests(requests: list[Tensors], work: Path) -> list[Path]:
    folders = [work / str(number) for number in range(len(requests))]
    for folder, request in zip(folders, requests, strict=True):
        folder.mkdir()
        for name, value in request.items():
            np.save(folder / f"{name}.npy", value)
    return folders


def outputs_in(work: Path, whose: str) -> NDArray[np.float32]:
    """Those of all the requests together, since one may be a single number."""
    return np.concatenate([np.load(it).ravel() for it in sorted(work.rglob(f"*.{whose}.npy"))])


def measure(name: str, args: argparse.Namespace, work: Path) -> bool:
    case = CASES[name]
    model = zoo.fetch(case.network, args.models) / "model.onnx"
    engine = work / "engine.smalti"
    device = "--device", args.device, "--threads", args.threads
    call(args.smalti, "build", model, "-o", engine, *device, *case.flags.split(), *args.flags)
    folders = write_requests(case.requests(), work)

    def answer(library: str) -> tuple[list[float], dict[Path, bytes]]:
        program = args.smalti.with_name(f"smalti_shipped_{library}")
        start = time.monotonic()
        first, peak, _ = call(program, engine, args.device, args.threads, *folders)
        outputs = {path: path.read_bytes() for path in work.rglob("*.out.npy")}
        return [float(first) - start, float(peak)], outputs

    _, bits = answer("smalti")
    same = answer("runtime_static")[1] == bits
    own, peer = [], []
    for _ in range(args.rounds):
        figures, outputs = answer("runtime")
        same &= outputs == bits
        own.append(figures)
        words = call(
            sys.executable, "-m", f"{__package__}.shipped_peer", model, args.threads, *folders
        )
        peer.append([float(word) for word in words])
    error = reference.relative_l2(outputs_in(work, "out"), outputs_in(work, "peer"))
    (seconds, peak), (peer_seconds, peer_peak) = np.median(own, 0), np.median(peer, 0)
    print(
        f"{name:9} engine {engine.stat().st_size / 1e6:5.1f} MB"
        f"  first answer {seconds * 1e3:6.1f} ms, ONNX Runtime {peer_seconds * 1e3:6.1f}"
        f"  peak {peak / 1e6:5.1f} MB, ONNX Runtime {peer_peak / 1e6:5.1f}"
        f"  error {error:.1e}  {'same' if same else 'OTHER'} bits",
        flush=True,
    )
    return same and error <= args.tolerance


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m models.benchmark.shipped",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=" ".join(CASES))
    add("--models", type=Path, default=catalog.MODELS, help="folder of the zoo's test folders")
    add("--smalti", type=Path, default=DEFAULT_BINARY, help="the binary (build/bin/smalti)")
    add("--device", default="cpu")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--flags", type=shlex.split, default=[], help="more flags for `build`")
    add("--tolerance", type=float, default=1e-4, help="relative L2; give 1e-2 for fp16")
    add("--rounds", type=int, default=9)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(unknown)}")
    verdicts = []
    for name in args.cases or CASES:
        with tempfile.TemporaryDirectory() as work:
            verdicts.append(measure(name, args, Path(work)))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
