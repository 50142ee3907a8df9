"""Draws operators at random shapes, checks their results, and ranks them by speed beside a peer.

    python -m models.sweep --seeds 0-300                      on a GPU in fp16, beside PyTorch
    python -m models.sweep --seeds 0-300 --device cpu         in float32, beside ONNX Runtime
    python -m models.sweep --seeds 0-3000 --only depthwise --keep slow/

Exits with 1 if a draw fails or is wrong.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from models import reference
from models.command import DEFAULT_BINARY
from models.sweep import peers, seeds

# The draws that are compiled side by side, and then timed one at a time; and the seconds for that.
BATCH = 2 * len(os.sched_getaffinity(0))
TIMEOUT = 60


@dataclass
class Result:
    name: str
    ms: float = 0
    peer_ms: float = 0
    slowest: str = ""  # kernel
    failure: str = ""

    @property
    def speedup(self) -> float:
        return 0 if self.failure else self.peer_ms / self.ms

    def __str__(self) -> str:
        if self.failure:
            return f"FAILED {self.name}: {self.failure}"
        return (
            f"{self.speedup:6.2f}x {self.ms:9.4f} {self.peer_ms:9.4f}  {self.name}  {self.slowest}"
        )


class Trial:
    """A draw on disk."""

    def __init__(self, seed: int, work: Path, on_cpu: bool) -> None:
        self.draw = seeds.draw(seed, seeds.CPU if on_cpu else seeds.GPU)
        self.result = Result(f"{seed} {seeds.family_of(seed)}: {self.draw.label}")
        self.inputs, self.learned = self.draw.tensors(np.float32 if on_cpu else np.float16)
        self.tolerance = 1e-4 if on_cpu else 3e-3
        self.folder = work / str(seed)
        self.folder.mkdir()
        onnx.save(self.draw.model(self.inputs, self.learned), self.folder / "model.onnx")
        for name, value in self.inputs.items():
            np.save(self.folder / f"{name}.npy", value)

    def record(self, figures: dict[str, Any]) -> None:
        if "failure" in figures:
            self.result.failure = figures["failure"]
            return
        self.result.ms = figures["ms"]
        if "kernels" not in figures:
            return
        kernel = max(figures["kernels"], key=lambda it: it["us"])
        roofline = kernel["roofline_us"]
        share = f", {kernel['us'] / roofline:.1f} times its roofline" if roofline else ""
        self.result.slowest = f"[{kernel['program']} of {len(figures['kernels'])}{share}]"

    def ask_peer(self, args: argparse.Namespace) -> NDArray[Any]:
        if args.peer == "onnxruntime":
            answer = peers.onnx_runtime(self.folder / "model.onnx", self.inputs, args.threads)
        else:
            answer = peers.pytorch(self.draw, self.inputs | self.learned, args.device)
        expected, self.result.peer_ms = answer
        return expected

    def check(self, expected: NDArray[Any]) -> None:
        error = reference.relative_l2(np.load(self.folder / "y.npy"), expected)
        if error > self.tolerance:
            self.result.failure = f"wrong, by {error:.1e}"


def time_smalti(trials: list[Trial], args: argparse.Namespace) -> None:
    """If one draw ends the process, the halves of the batch are tried apart to find it."""
    command = [args.timer, args.device, str(args.threads), *(it.folder for it in trials)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=True)
    except subprocess.SubprocessError as error:
        if len(trials) == 1:
            said = error.stderr if isinstance(error, subprocess.CalledProcessError) else ""
            trials[0].result.failure = f"{error} {said}".strip()
            return
        time_smalti(trials[: len(trials) // 2], args)
        time_smalti(trials[len(trials) // 2 :], args)
        return
    for trial, line in zip(trials, done.stdout.splitlines(), strict=True):
        trial.record(json.loads(line))


def run_batch(batch: list[int], work: Path, args: argparse.Namespace) -> list[Trial]:
    with ThreadPoolExecutor() as pool:
        trials = list(pool.map(lambda seed: Trial(seed, work, args.device == "cpu"), batch))
        time_smalti(trials, args)
        timed = [it for it in trials if not it.result.failure]
        list(pool.map(Trial.check, timed, [it.ask_peer(args) for it in timed]))
    return trials


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m models.sweep",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--seeds", type=lambda text: range(*map(int, text.split("-"))), default=range(300))
    add("--only", nargs="+", choices=sorted({it.__name__ for it in seeds.FAMILIES}))
    add("--timer", type=Path, default=DEFAULT_BINARY.with_name("smalti_sweep_timer"))
    add("--device", default="cuda")
    add("--threads", type=int, default=1, help="of both, on the CPU")
    add("--peer", choices=["pytorch", "onnxruntime"], help="by default, the device's usual one")
    add("--keep", type=Path, help="gets the model and inputs of each draw that is behind its peer")
    args = parser.parse_args()
    args.peer = args.peer or ("onnxruntime" if args.device == "cpu" else "pytorch")
    return args


def main() -> int:
    args = parse_arguments()
    chosen = [seed for seed in args.seeds if not args.only or seeds.family_of(seed) in args.only]
    results = []
    for first in range(0, len(chosen), BATCH):
        with tempfile.TemporaryDirectory() as work:
            for trial in run_batch(chosen[first : first + BATCH], Path(work), args):
                if args.keep and trial.result.speedup < 1:
                    shutil.copytree(trial.folder, args.keep / trial.folder.name, dirs_exist_ok=True)
                results.append(trial.result)
                print(trial.result, file=sys.stderr, flush=True)

    print("speedup Smalti ms   peer ms  seed and draw  [slowest kernel]")
    print(*sorted(results, key=lambda it: it.speedup), sep="\n")
    speedups = [it.speedup for it in results if not it.failure]
    behind = [f"{sum(it < bar for it in speedups)} under {bar}x" for bar in (0.7, 1)]
    print(f"{len(results)} draws: {len(results) - len(speedups)} failed, {', '.join(behind)}")
    print(f"Geometric mean speedup: {statistics.geometric_mean(speedups or [1]):.2f}x")
    return 1 if len(speedups) < len(results) else 0


if __name__ == "__main__":
    sys.exit(main())
