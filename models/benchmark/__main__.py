"""Times Smalti beside its peers, and checks its outputs against ONNX Runtime's in the same run.

    python -m models.benchmark                                  the GPU cases, in fp16
    python -m models.benchmark --peers eager,compiled unet:1    measures PyTorch too
    python -m models.benchmark --device cpu --threads 1         beside ONNX Runtime
    python -m models.benchmark --flags=--tune --also=--profile bert_128:1
    python -m models.benchmark --device cpu --zoo gpt2 piper    every data set of the zoo's folders

Exits with 1 if any case fails or is wrong.
"""

import argparse
import dataclasses
import json
import os
import shlex
import sys
from pathlib import Path

from models import catalog, zoo
from models.benchmark import pytorch_peers, report
from models.benchmark.cases import CPU_CASES, GPU_CASES, Case, Workload, prepare
from models.benchmark.cpu_engines import Engine, Job
from models.command import DEFAULT_BINARY, CommandError, Smalti, shape_flags
from models.data_sets import StoredDataSet, data_sets_in

# The largest relative L2 error that counts as correct.
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 8e-2}
PEER_SECONDS = 2.0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m models.benchmark",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("cases", nargs="*", type=Case.parse, metavar="CASE", help=" ".join(GPU_CASES))
    add(
        "--zoo", nargs="+", default=[], choices=catalog.NAMES, metavar="NAME", help="see models.zoo"
    )
    add("--models", type=Path, default=catalog.MODELS, help="folder of the zoo's test folders")
    add("--smalti", type=Path, default=DEFAULT_BINARY, help="the binary (build/bin/smalti)")
    add("--device", default="cuda")
    add("--precision", choices=TOLERANCES, help="fp16 on a GPU and fp32 on the CPU, by default")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="of both, on the CPU")
    add("--dynamic", action="store_true", help="leave batch and length symbolic")
    add("--ragged", action="store_true", help="mask up to three quarters of a sequence")
    add("--flags", type=shlex.split, default=[], help="more flags for `run` and `bench`")
    add("--also", type=shlex.split, help="flags of one more `bench`, whose output goes to --out")
    add("--timeout", type=float, default=120, help="seconds for each Smalti process")
    add(
        "--peers", type=lambda text: text.split(","), default=[], help=",".join(pytorch_peers.PEERS)
    )
    add("--peer-timeout", type=float, default=1800, help="seconds for all PyTorch's cases together")
    add("--graphs", type=Path, default=catalog.WEIGHTLESS, help="folder of weightless graphs")
    add("--work", type=Path, default=catalog.CACHE / "benchmark", help="keeps models and inputs")
    add("--out", type=Path, help="gets results.json and smalti.txt (WORK/out)")
    add("--prepare", action="store_true", help="fill the work folder and stop")
    args = parser.parse_args()
    on_cpu = args.device == "cpu"
    if not args.prepare and not args.smalti.is_file():
        parser.error(f"{args.smalti} does not exist: run ./dev build, or give --smalti")
    if set(args.peers) - set(pytorch_peers.PEERS) or (args.peers and on_cpu):
        parser.error(f"--peers chooses among {', '.join(pytorch_peers.PEERS)}, on a GPU")
    if not args.cases and not args.zoo:
        args.cases = [Case.parse(text) for text in (CPU_CASES if on_cpu else GPU_CASES)]
    args.precision = args.precision or ("fp32" if on_cpu else "fp16")
    args.out = args.out or args.work / "out"
    return args


def measure_smalti(load: Workload | StoredDataSet, args: argparse.Namespace) -> report.Result:
    inputs = load.input_files()
    flags = ["--device", args.device, *args.flags]
    flags += ["--precision", args.precision] if args.precision != "fp32" else []
    flags += ["--threads", str(args.threads)] if args.device == "cpu" else []
    flags += [] if args.dynamic else shape_flags(inputs)
    smalti = Smalti(args.smalti, load.model, inputs, flags, args.timeout, args.out / "smalti.txt")
    result = report.Result(load.name)
    tolerance = TOLERANCES[args.precision]
    if isinstance(load, StoredDataSet):
        tolerance = max(tolerance, catalog.tolerance(load.model.parent.name))
    try:
        result.figures = smalti.bench()  # first, so that compile_s is not of a cache `run` filled
        result.error = smalti.error(load.expected())
        if result.error > tolerance:
            result.failure = f"the error is over {tolerance:g}"
        if args.also:
            smalti.call("bench", *args.also)
    except CommandError as error:
        result.failure = str(error)
    return result


def main() -> int:
    args = parse_arguments()
    workloads = [Workload(case, args.work, args.ragged) for case in dict.fromkeys(args.cases)]
    prepare(workloads, args.graphs)
    folders = [zoo.fetch(name, args.models, args.graphs) for name in args.zoo]
    stored = [data_set for folder in folders for data_set in data_sets_in(folder)]
    if args.prepare:
        return 0
    args.out.mkdir(parents=True, exist_ok=True)
    measured = {}
    if args.peers and workloads:
        logs = args.work / "pytorch"
        logs.mkdir(exist_ok=True)
        cases = [load.case for load in workloads]
        measured = pytorch_peers.measure(cases, args.precision, args.peers, logs, args.peer_timeout)

    peers = ("onnxruntime",) if args.device == "cpu" else pytorch_peers.PEERS
    print(report.header(peers), flush=True)
    results = []
    loads: list[Workload | StoredDataSet] = [*workloads, *stored]
    for load in loads:
        result = measure_smalti(load, args)
        if args.device == "cpu":
            with Engine("onnxruntime", Job(load.model, load.input_files(), args.threads)) as peer:
                result.measured_peers = {peer.name: 1000 * peer.median_seconds(PEER_SECONDS)}
        elif isinstance(load, Workload):
            result.measured_peers = measured.get(load.case, {})
            result.recorded_peers = pytorch_peers.recorded(load.case, args.precision)
        results.append(result)
        print(report.row(result, peers), flush=True)
        rows = [dataclasses.asdict(result) for result in results]
        (args.out / "results.json").write_text(json.dumps(rows, indent=1))
    late = [load.name for load in workloads if load.case.architecture in catalog.LATE]
    print("\n" + report.summary(results, pytorch_peers.RECORDED_ON, late))
    return 1 if any(result.failure for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
