"""Times one token of a decoder, and checks its logits against ONNX Runtime's.

    python -m models.benchmark.decoders                           Llama 1B, in fp16 and in 4 bits
    python -m models.benchmark.decoders --device cpu model.onnx   beside ONNX Runtime

Exits with 1 if any case is wrong.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from models import catalog, decoders, reference
from models.command import DEFAULT_BINARY
from models.samples import Tensors

LLAMAS = ["llama_1b", "llama_1b_int4"]
# The largest relative L2 error that counts as correct, with 16-bit floats.
TOLERANCE = 1e-2
PEER_RUNS = 64
PEER_PROVIDERS = ["CPUExecutionProvider"]


def model_of(case: str, args: argparse.Namespace) -> Path:
    if case not in LLAMAS:
        return Path(case)
    path: Path = args.work / f"{case}.onnx"
    if not path.exists():
        model = decoders.weightless_llama(args.graphs)
        if case.endswith("int4"):
            decoders.to_four_bits(model)
        decoders.save_filled(model, path)
    return path


def step_inputs(graph: onnx.GraphProto, context: int, head_width: int) -> Tensors:
    """One token after a cache of noise."""
    random = np.random.default_rng(0)
    known = {
        "input_ids": np.array([[1000]]),
        "attention_mask": np.ones((1, context), np.int64),
        "position_ids": np.array([[context - 1]]),
    }
    inputs = {}
    for port in graph.input:
        tensor = port.type.tensor_type
        if port.name in known:
            inputs[port.name] = known[port.name]
            continue
        _, heads, _, width = (size.dim_value for size in tensor.shape.dim)
        noise = random.standard_normal((1, heads, context - 1, width or head_width), np.float32)
        inputs[port.name] = noise.astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return inputs


def expected_logits(model: Path, inputs: Tensors, threads: int) -> NDArray[Any]:
    """ONNX Runtime's on the CPU, without the rounding of activations that a file may allow."""
    exact = onnx.load(model, load_external_data=False)
    for node in exact.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    options = peer_options(threads)
    # Otherwise it would first widen and pack every weight.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(model.absolute().parent)
    )
    session = onnxruntime.InferenceSession(exact.SerializeToString(), options, PEER_PROVIDERS)
    return np.asarray(session.run(None, inputs)[0])


def peer_options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return options


def peer_step(model: Path, inputs: Tensors, threads: int) -> tuple[float, NDArray[Any]]:
    """The milliseconds and the logits of a step of ONNX Runtime on the file as it is."""
    session = onnxruntime.InferenceSession(model, peer_options(threads), PEER_PROVIDERS)
    seconds = []
    for _ in range(PEER_RUNS):
        start = time.perf_counter()
        logits = session.run(None, inputs)[0]
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds), logits


def measure(case: str, args: argparse.Namespace) -> dict[str, Any]:
    model = model_of(case, args)
    graph = onnx.load(model, load_external_data=False).graph
    inputs = step_inputs(graph, args.context, args.head_width)
    folder = args.work / f"{model.stem}-step"
    folder.mkdir(exist_ok=True)
    for name, array in inputs.items():
        np.save(folder / f"{name}.npy", array)
    command = [args.program, model, args.device, folder, str(args.threads)]
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    expected = expected_logits(model, inputs, args.threads)
    peer_ms, rounding = None, 0.0
    if args.device == "cpu":  # Both engines round the activations if the file asks for that
        peer_ms, logits = peer_step(model, inputs, args.threads)
        rounding = reference.relative_l2(logits, expected)
    error = reference.relative_l2(np.load(folder / "logits.npy"), expected)
    correct = error <= max(TOLERANCE, 2 * rounding)
    return {"case": case, **figures, "onnxruntime_ms": peer_ms, "error": error, "correct": correct}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m models.benchmark.decoders",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("cases", nargs="*", default=LLAMAS, metavar="CASE", help=f"{', '.join(LLAMAS)}, or a file")
    add("--program", type=Path, default=DEFAULT_BINARY.with_name("smalti_decode_steps"))
    add("--device", default="cuda")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="of both, on the CPU")
    add("--context", type=int, default=1024, help="the keys that the token attends to")
    add("--head-width", type=int, default=64, help="for a model that leaves it open")
    add("--graphs", type=Path, default=catalog.WEIGHTLESS, help="folder of weightless graphs")
    add("--work", type=Path, default=catalog.CACHE / "benchmark", help="keeps models and inputs")
    add("--kernels", action="store_true", help="also print each kernel's microseconds")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    args.work.mkdir(parents=True, exist_ok=True)
    correct = True
    for case in args.cases:
        figures = measure(case, args)
        if not args.kernels:
            figures["kernels"] = len(figures["kernels"])
        print(json.dumps(figures), flush=True)
        correct &= figures["correct"]
    return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
