"""Draws operators at random shapes, checks their results, and ranks them by speed beside a peer.

    python -m models.sweep --seeds 0-300                      on a GPU in fp16, beside PyTorch
    python -m models.sweep --seeds 0-300 --device cpu         in float32, beside ONNX Runtime
    python -m models.sweep --seeds 0-3000 --only depthwise --keep slow/

Exits with 1 if a draw fails or is wrong.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from models import reference
from models.command import DEFAULT_BINARY, CommandError, Smalti
from models.sweep import peers, seeds

SECONDS = 0.1  # of timing
BATCH = 16  # draws that are compiled side by side, and then timed one at a time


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
    """A draw on disk, which Smalti has compiled and run once."""

    def __init__(self, seed: int, work: Path, args: argparse.Namespace) -> None:
        self.args = args
        on_cpu = args.device == "cpu"
        self.draw = seeds.draw(seed, seeds.CPU if on_cpu else seeds.GPU)
        self.result = Result(f"{seed} {seeds.family_of(seed)}: {self.draw.label}")
        self.inputs, self.learned = self.draw.tensors(np.float32 if on_cpu else np.float16)
        self.folder = work / str(seed)
        self.folder.mkdir(parents=True, exist_ok=True)
        onnx.save(self.draw.model(self.inputs, self.learned), self.folder / "model.onnx")
        files = {name: self.folder / f"{name}.npy" for name in self.inputs}
        for name, file in files.items():
            np.save(file, self.inputs[name])
        flags = ["--device", args.device, *(["--threads", str(args.threads)] if on_cpu else [])]
        self.smalti = Smalti(args.smalti, self.folder / "model.onnx", files, flags, timeout=60)
        try:
            self.smalti.call("run", "-o", str(self.folder))
        except CommandError as error:
            self.result.failure = str(error)

    def measure(self) -> None:
        args, result = self.args, self.result
        if args.peer == "onnxruntime":
            answer = peers.onnx_runtime(self.smalti.model, self.inputs, args.threads)
        else:
            answer = peers.pytorch(self.draw, self.inputs | self.learned, args.device)
        expected, result.peer_ms = answer
        error = reference.relative_l2(np.load(self.folder / "y.npy"), expected)
        if error > (1e-4 if args.device == "cpu" else 3e-3):
            result.failure = f"wrong, by {error:.1e}"
            return
        figures: dict[str, Any] = self.smalti.bench("--profile", "--seconds", str(SECONDS))
        result.ms = figures["median_ms"]
        kernel = max(figures["profile"], key=lambda it: it["us"])
        roofline = kernel["roofline_us"]
        share = f", {kernel['us'] / roofline:.1f} times its roofline" if roofline else ""
        result.slowest = f"[{kernel['program']} of {figures['kernels']}{share}]"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m models.sweep",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--seeds", type=lambda text: range(*map(int, text.split("-"))), default=range(300))
    add("--only", nargs="+", choices=sorted({it.__name__ for it in seeds.FAMILIES}))
    add("--smalti", type=Path, default=DEFAULT_BINARY)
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
            with ThreadPoolExecutor() as pool:
                batch = chosen[first : first + BATCH]
                trials = list(pool.map(lambda seed: Trial(seed, Path(work), args), batch))
            for trial in trials:
                if not trial.result.failure:
                    trial.measure()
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
