"""Times fp16 matrix products on a GPU, with dense weights and with two of every four set to zero.

    python -m models.benchmark.sparse 4096x4096x4096 12288x3072x768      rows x depth x columns

Exits with 1 if a result is wrong.
"""

import argparse
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from models.command import DEFAULT_BINARY, Smalti

TOLERANCE = 1e-3


def pruned(weights: NDArray[Any]) -> NDArray[Any]:
    fours = weights.reshape(-1, 4, weights.shape[1])
    patterns = np.array(
        [[not code >> bit & 1 for bit in range(4)] for code in (3, 5, 6, 9, 10, 12)]
    )
    kept = patterns[np.random.default_rng(1).integers(6, size=fours[:, 0].shape)]
    return np.asarray(fours * kept.transpose(0, 2, 1)).reshape(weights.shape)


def measure(
    x: NDArray[Any], weights: NDArray[Any], args: argparse.Namespace
) -> tuple[float, float]:
    """Milliseconds, and the error."""
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21]> '
        f"g (float16[{len(x)},{len(weights)}] x) => (float16[?,?] y) {{ y = MatMul(x, w) }}"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(model, folder / "model.onnx")
        np.save(folder / "x.npy", x)
        smalti = Smalti(args.smalti, folder / "model.onnx", {"x": folder / "x.npy"}, args.flags)
        expected = {"y": x.astype(np.float32) @ weights.astype(np.float32)}
        return smalti.bench("--seconds", "0.1")["median_ms"], smalti.error(expected)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m models.benchmark.sparse",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sizes", nargs="+", metavar="ROWSxDEPTHxCOLUMNS")
    parser.add_argument("--smalti", type=Path, default=DEFAULT_BINARY)
    parser.add_argument("--flags", type=shlex.split, default="--device cuda")
    args = parser.parse_args()
    print(
        "| Rows x depth x columns | Dense, ms | 2:4, ms | Speedup | Error |\n|---|--:|--:|--:|--:|"
    )
    random = np.random.default_rng(0)
    failed = False
    for size in args.sizes:
        rows, depth, columns = map(int, size.split("x"))
        x = random.standard_normal((rows, depth), np.float32).astype(np.float16)
        weights = random.standard_normal((depth, columns), np.float32) / depth**0.5
        dense, first = measure(x, weights.astype(np.float16), args)
        sparse, second = measure(x, pruned(weights).astype(np.float16), args)
        failed |= not (first <= TOLERANCE and second <= TOLERANCE)
        print(
            f"| {size} | {dense:.3g} | {sparse:.3g} | {dense / sparse:.2f}x | {second:.1e} |",
            flush=True,
        )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
