"""Times sorting, scanning, scattering and recurrent operators, checked against ONNX Runtime.

    python -m models.benchmark.operators                  on a GPU, beside PyTorch and torchvision
    python -m models.benchmark.operators --device cpu     beside ONNX Runtime, on one thread

Everything is float32, with inputs and outputs on the device. Exits with 1 if a case is wrong.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from models import reference
from models.command import DEFAULT_BINARY, CommandError, Smalti
from models.samples import Tensors

TOLERANCE = 1e-4  # relative L2; integers must be equal
SECONDS = 0.1  # of timing, for each side of each case

Call = Callable[[], object]
random = np.random.default_rng(0)


@dataclass
class Operator:
    """One node. Its operands are `inputs` and then `constants`, in order."""

    name: str
    op: str
    inputs: Tensors
    constants: Tensors = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: tuple[str, ...] = ("y",)

    def model(self) -> onnx.ModelProto:
        operands = [*self.inputs, *self.constants]
        graph = helper.make_graph(
            [helper.make_node(self.op, operands, self.outputs, **self.attributes)],
            self.name,
            [
                helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
                for k, v in self.inputs.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in self.outputs],
            [numpy_helper.from_array(value, name) for name, value in self.constants.items()],
        )
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
        return onnx.shape_inference.infer_shapes(model)


def normal(*shape: int, scale: float = 1) -> NDArray[np.float32]:
    return random.standard_normal(shape, np.float32) * np.float32(scale)


def top_k(rows: int, length: int, k: int) -> Operator:
    inputs = {"x": normal(rows, length)}
    return Operator(
        f"topk_{rows}x{length}_k{k}", "TopK", inputs, {"k": np.array([k])}, {}, ("y", "i")
    )


def cumsum(rows: int, length: int) -> Operator:
    inputs = {"x": normal(rows, length)}
    return Operator(f"cumsum_{rows}x{length}", "CumSum", inputs, {"axis": np.array(1)})


def scatter_elements(rows: int, places: int, count: int) -> Operator:
    indices = random.integers(0, places, (rows, count))
    inputs: Tensors = {"x": normal(rows, places), "i": indices, "u": normal(rows, count)}
    name = f"scatter_add_{rows}x{count}_in_{places}"
    return Operator(name, "ScatterElements", inputs, {}, {"axis": 1, "reduction": "add"})


def scatter_nd(places: int, count: int, width: int, reduction: str) -> Operator:
    indices = random.choice(places, (count, 1), replace=reduction != "none")
    inputs: Tensors = {"x": normal(places, width), "i": indices, "u": normal(count, width)}
    name = f"scatter_nd_{reduction}_{count}x{width}_in_{places}"
    return Operator(name, "ScatterND", inputs, {}, {"reduction": reduction})


def suppression(count: int, classes: int, most: int, least: float = -np.inf) -> Operator:
    corners = random.uniform(0, 600, (1, count, 2))
    boxes = np.concatenate([corners, corners + random.uniform(30, 200, corners.shape)], axis=2)
    inputs = {"boxes": boxes.astype(np.float32), "scores": normal(1, classes, count)}
    constants = {"most": np.array([most]), "overlap": np.array([0.5], np.float32)}
    constants["least"] = np.array([least], np.float32)
    return Operator(f"nms_{classes}x{count}_most{most}", "NonMaxSuppression", inputs, constants)


def lstm(steps: int, batch: int, units: int, directions: int) -> Operator:
    weights = {name: normal(directions, 4 * units, units, scale=units**-0.5) for name in "WR"}
    weights["B"] = normal(directions, 8 * units, scale=0.1)
    direction = "forward" if directions == 1 else "bidirectional"
    return Operator(
        f"lstm_{steps}x{batch}x{units}_{direction}",
        "LSTM",
        {"x": normal(steps, batch, units)},
        weights,
        {"hidden_size": units, "direction": direction},
    )


def operators() -> list[Operator]:
    return [
        top_k(32, 50257, 50),
        top_k(1, 672000, 300),
        top_k(4096, 64, 8),
        top_k(1, 100000, 100000),
        cumsum(1, 1 << 20),
        cumsum(4096, 512),
        scatter_elements(64, 4096, 2048),
        scatter_nd(16384, 2048, 128, "none"),
        scatter_nd(10000, 50000, 64, "add"),
        suppression(4000, 1, 300),
        suppression(1000, 20, 1000),
        suppression(8400, 80, 100, least=2.5),
        lstm(128, 1, 256, 2),
        lstm(64, 32, 128, 1),
    ]


def pytorch_ms(operator: Operator) -> float:
    """Eager calls back to back. Its scatters add with atomics, in no fixed order."""
    import torch  # only the peer on a GPU needs it
    import torchvision

    torch.backends.cudnn.allow_tf32 = False
    x, *rest = (torch.from_numpy(value).cuda() for value in operator.inputs.values())
    call: Call
    if operator.op == "TopK":
        call = partial(x.topk, int(operator.constants["k"][0]))
    elif operator.op == "CumSum":
        call = partial(x.cumsum, 1)
    elif operator.op == "ScatterElements":
        call = partial(x.scatter_add, 1, rest[0], rest[1])
    elif operator.op == "ScatterND":
        method = x.index_add if operator.attributes["reduction"] == "add" else x.index_copy
        call = partial(method, 0, rest[0][:, 0], rest[1])
    elif operator.op == "NonMaxSuppression":
        least = float(operator.constants["least"][0])

        def call() -> object:
            labels, positions = (rest[0][0] > least).nonzero(as_tuple=True)
            scores = rest[0][0, labels, positions]
            return torchvision.ops.batched_nms(x[0, positions], scores, labels, 0.5)

        if rest[0].shape[1] == 1:
            call = partial(torchvision.ops.nms, x[0], rest[0][0, 0], 0.5)
    else:
        both = operator.attributes["direction"] == "bidirectional"
        call = partial(torch.nn.LSTM(x.shape[2], x.shape[2], bidirectional=both).cuda(), x)
    with torch.no_grad():
        return median_ms(call, 10, torch.cuda.synchronize)


def median_ms(call: Call, repeats: int = 1, finish: Call = lambda: None) -> float:
    rounds: list[float] = []
    while len(rounds) < 4 or sum(rounds[1:]) < SECONDS:
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        finish()
        rounds.append(time.perf_counter() - began)
    return 1000 * statistics.median(rounds[1:]) / repeats


def prepare(operator: Operator, folder: Path, args: argparse.Namespace) -> tuple[Smalti, str]:
    """Runs the operator once, which also compiles it. Gives what is wrong, if anything is."""
    folder.mkdir()
    onnx.save(operator.model(), folder / "model.onnx")
    inputs = {name: folder / f"{name}.npy" for name in operator.inputs}
    for name, file in inputs.items():
        np.save(file, operator.inputs[name])
    flags = ["--device", args.device, *(["--threads", "1"] if args.device == "cpu" else [])]
    smalti = Smalti(args.smalti, folder / "model.onnx", inputs, flags)
    try:
        smalti.call("run", "-o", str(folder))
    except CommandError as error:
        return smalti, str(error)
    for name, expected in reference.run(
        reference.open_session(smalti.model), operator.inputs
    ).items():
        wrongness = reference.relative_l2(np.load(folder / f"{name}.npy"), expected)
        if wrongness > (TOLERANCE if expected.dtype == np.float32 else 0):
            return smalti, f"{name} is wrong, by {wrongness:.1e}"
    return smalti, ""


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prefix", nargs="?", default="", help="of the names of the cases to run")
    parser.add_argument("--smalti", type=Path, default=DEFAULT_BINARY)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    chosen = [operator for operator in operators() if operator.name.startswith(args.prefix)]
    on_cpu = args.device == "cpu"
    with tempfile.TemporaryDirectory() as work:
        with ThreadPoolExecutor() as pool:
            ready = list(pool.map(lambda it: prepare(it, Path(work, it.name), args), chosen))
        print(f"{'ms':42}{'Smalti':>9}{'ONNX Runtime' if on_cpu else 'PyTorch':>14}  kernels")
        for operator, (smalti, failure) in zip(chosen, ready, strict=True):
            if failure:
                print(f"{operator.name:42}{failure}", flush=True)
                continue
            figures = smalti.bench("--seconds", str(SECONDS))
            own = figures["host_ms" if on_cpu else "median_ms"]  # timed as the peer is
            if on_cpu:
                peer = median_ms(
                    partial(reference.open_session(smalti.model).run, None, operator.inputs)
                )
            else:
                peer = pytorch_ms(operator)
            row = f"{operator.name:42}{own:9.4f}{peer:14.4f}{figures['kernels']:9}"
            print(row, flush=True)
    return 1 if any(failure for _, failure in ready) else 0


if __name__ == "__main__":
    sys.exit(main())
