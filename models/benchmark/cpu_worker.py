"""A peer's side of the CPU benchmark, in a process of its own: see timer.cpp, which is Smalti's.

    python cpu_worker.py PEER MODEL THREADS PRECISION FOLDER [NAME FILE]...

FOLDER/sizes.json gives the named dimensions. With "ready" it prints the bytes that Python and
NumPy held before the peer was imported.
"""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Inputs = dict[str, NDArray[Any]]
Sizes = dict[str, int]
Run = Callable[[], list[NDArray[Any]]]


def onnxruntime_run(model: str, threads: int, _precision: str, inputs: Inputs, sizes: Sizes) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # errors only
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)


def openvino_run(model: str, threads: int, precision: str, inputs: Inputs, _sizes: Sizes) -> Run:
    import openvino

    core = openvino.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        # By itself it takes bf16 wherever the CPU has it.
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
    }
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    del graph
    return lambda: list(request.infer(inputs, share_inputs=True, share_outputs=True).values())


PEERS = {"onnxruntime": onnxruntime_run, "openvino": openvino_run}


def median_run(run: Run, seconds: float) -> float:
    runs: list[float] = []
    first = time.perf_counter()
    while not runs or time.perf_counter() - first < seconds:
        start = time.perf_counter()
        run()
        runs.append(time.perf_counter() - start)
    return statistics.median_low(runs)


def main() -> None:
    peer, model, threads, precision, folder, *given = sys.argv[1:]
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    inputs = {name: np.load(file) for name, file in zip(given[::2], given[1::2], strict=True)}
    sizes = json.loads(Path(folder, "sizes.json").read_text())
    run = PEERS[peer](model, int(threads), precision, inputs, sizes)
    outputs = run()
    print("ready", resident, flush=True)
    for position, output in enumerate(outputs):
        np.save(Path(folder, f"{position}.npy"), output)
    del outputs
    for line in sys.stdin:
        print(median_run(run, float(line)), flush=True)


if __name__ == "__main__":
    main()
