"""Times Smalti on the CPU beside ONNX Runtime and, if it is installed, OpenVINO.

    python -m models.benchmark.cpu                        nine networks, on one thread and on all
    python -m models.benchmark.cpu --threads 4 bert-random
    python -m models.benchmark.cpu all-MiniLM-L6-v2 --quantised model_quantized.onnx

The engines take turns, a round each. A figure is the median run of an engine's median round.
Exits with 1 if Smalti fails or is wrong: on a quantised file, if it is clearly farther than the
first peer from the original.
"""

import argparse
import dataclasses
import json
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from models import catalog, zoo
from models.benchmark import cpu_worker
from models.benchmark.cpu_engines import SMALTI, Engine, Job, installed_peers
from models.benchmark.quantised import MARGIN
from models.command import DEFAULT_BINARY, CommandError, read_tensor
from models.data_sets import StoredDataSet, data_sets_in
from models.reference import relative_l2

NETWORKS = [
    "resnet50-random",
    "mobilenet_v3_large-random",
    "efficientnet_b0-random",
    "minilm-random",
    "bert-random",
    "vit_b16-random",
    "whisper_encoder-random",
    "rapidocr_detector",
    "silero_vad",
]
BFLOAT_TOLERANCE = 8e-2


@dataclass
class Row:
    """One network on one number of threads. The dictionaries are by engine."""

    network: str
    threads: int
    milliseconds: dict[str, float] = field(default_factory=dict)
    spreads: dict[str, float] = field(default_factory=dict)  # the rounds' range over their median
    peak_megabytes: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # relative L2
    failures: dict[str, str] = field(default_factory=dict)
    cold_peak_megabytes: float | None = None  # Smalti's when it also compiles
    cold_start_seconds: float | None = None
    cached_start_seconds: float | None = None

    @property
    def speedup(self) -> float | None:
        """Over the faster peer. A wrong answer has no time."""
        peers = [time for engine, time in self.milliseconds.items() if engine != SMALTI]
        ours = self.milliseconds.get(SMALTI)
        return min(peers) / ours if peers and ours else None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m models.benchmark.cpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("networks", nargs="*", default=NETWORKS, metavar="NAME", help="see models.zoo")
    add("--threads", type=int, action="append", help="may be repeated; 1 and all by default")
    add("--peers", nargs="*", default=installed_peers(), choices=cpu_worker.PEERS)
    add("--precision", default="fp32", choices=["fp32", "bf16"], help="of Smalti and OpenVINO")
    add("--quantised", type=Path, metavar="FILE", help="runs in place of the one network")
    add("--rounds", type=int, default=5)
    add("--seconds", type=float, default=0.3, help="of each engine in each round")
    add("--timer", type=Path, default=DEFAULT_BINARY.with_name("smalti_timer"))
    add("--models", type=Path, default=catalog.MODELS, help="folder of the zoo's test folders")
    add("--graphs", type=Path, default=catalog.WEIGHTLESS, help="folder of weightless graphs")
    add("--json", type=Path, help="gets every figure")
    args = parser.parse_args()
    if not args.timer.is_file():
        parser.error(f"{args.timer} does not exist: run ./dev build, or give --timer")
    if unknown := set(args.networks) - set(catalog.NAMES):
        parser.error(f"the zoo has no {', '.join(sorted(unknown))}")
    if min(args.rounds, *args.threads or [1]) < 1:
        parser.error("--rounds and --threads count from 1")
    if args.quantised and (len(args.networks) != 1 or not args.peers):
        parser.error("--quantised needs one network and a peer")
    args.threads = args.threads or sorted({1, len(os.sched_getaffinity(0))})
    return args


def start_smalti(row: Row, job: Job, timer: Path) -> Engine:
    """Starts it twice: with an empty cache of code, and then with what that left there."""
    with tempfile.TemporaryDirectory() as cache:
        with Engine(SMALTI, job, timer, Path(cache)) as cold:
            row.cold_start_seconds = cold.start_seconds
            row.cold_peak_megabytes = cold.peak_bytes() / 1e6
        cached = Engine(SMALTI, job, timer, Path(cache))
    row.cached_start_seconds = cached.start_seconds
    return cached


def error_of(engine: Engine, data_set: StoredDataSet) -> float:
    outputs = range(len(list(data_set.folder.glob("output_*.pb"))))
    expected = (read_tensor(data_set.folder / f"output_{i}.pb") for i in outputs)
    return max(relative_l2(np.asarray(engine.output(i)), x) for i, x in enumerate(expected))


def measure(network: str, threads: int, args: argparse.Namespace) -> Row:
    data_set = data_sets_in(zoo.fetch(network, args.models, args.graphs))[0]
    job = Job(args.quantised or data_set.model, data_set.input_files(), threads, args.precision)
    tolerance = BFLOAT_TOLERANCE if args.precision == "bf16" else catalog.tolerance(network)
    row = Row(network, threads)
    with ExitStack() as stack:
        engines = []
        for name in [*args.peers, SMALTI]:
            try:
                engine = start_smalti(row, job, args.timer) if name == SMALTI else Engine(name, job)
            except CommandError as error:
                row.failures[name] = str(error)
                continue
            row.errors[name] = error_of(stack.enter_context(engine), data_set)
            if args.quantised:
                tolerance = MARGIN * next(iter(row.errors.values()))
            if row.errors[name] <= tolerance:
                engines.append(engine)
            else:
                row.failures[name] = f"{name}'s error is {row.errors[name]:.1e}, over {tolerance:g}"
        rounds = [[it.median_seconds(args.seconds) for it in engines] for _ in range(args.rounds)]
        for engine, medians in zip(engines, zip(*rounds, strict=True), strict=True):
            row.milliseconds[engine.name] = 1000 * statistics.median(medians)
            row.spreads[engine.name] = (max(medians) - min(medians)) / statistics.median(medians)
            row.peak_megabytes[engine.name] = engine.peak_bytes() / 1e6
    return row


def header(engines: list[str]) -> str:
    titles = ["threads", *(f"{engine} ms" for engine in engines), "speedup", "spread", "error"]
    titles += [*(f"{engine} MB" for engine in engines), "cold MB", "cold s", "cached s"]
    return f"| network | {' | '.join(titles)} |\n|---|{'--:|' * len(titles)}"


def line(row: Row, engines: list[str]) -> str:
    cells = [(row.milliseconds.get(engine), "{:.4g}") for engine in engines]
    cells += [(row.speedup, "{:.2f}x"), (max(row.spreads.values(), default=None), "{:.0%}")]
    cells += [(row.errors.get(SMALTI), "{:.0e}")]
    cells += [(row.peak_megabytes.get(engine), "{:.0f}") for engine in engines]
    cells += [(row.cold_peak_megabytes, "{:.0f}")]
    cells += [(row.cold_start_seconds, "{:.2f}"), (row.cached_start_seconds, "{:.2f}")]
    texts = ["" if value is None else pattern.format(value) for value, pattern in cells]
    return f"| {row.network} | {row.threads} | {' | '.join(texts)} |"


def summary(rows: list[Row], engines: list[str]) -> str:
    lines = [f"{row.network}: {failure}" for row in rows for failure in row.failures.values()]
    counts = sorted({row.threads for row in rows})
    fewest = {row.network: row.milliseconds for row in rows if row.threads == counts[0]}
    for threads in counts:
        group = [row for row in rows if row.threads == threads]
        if speedups := [row.speedup for row in group if row.speedup]:
            lines.append(
                f"Threads {threads}: geometric mean speedup "
                f"{statistics.geometric_mean(speedups):.2f}x, least {min(speedups):.2f}x "
                f"({len(speedups)} of {len(group)} networks)"
            )
        for engine in engines if threads > counts[0] else []:
            gains = [
                fewest[row.network][engine] / row.milliseconds[engine]
                for row in group
                if engine in row.milliseconds and engine in fewest[row.network]
            ]
            if gains:
                mean = statistics.geometric_mean(gains)
                lines.append(f"  {engine} is {mean:.2f}x as fast as on {counts[0]}")
    return "\n".join(lines)


def main() -> int:
    args = parse_arguments()
    engines = [SMALTI, *args.peers]
    print(header(engines), flush=True)
    rows = []
    for threads in args.threads:
        for network in args.networks:
            rows.append(measure(network, threads, args))
            print(line(rows[-1], engines), flush=True)
    print("\n" + summary(rows, engines))
    if args.json:
        args.json.write_text(json.dumps([dataclasses.asdict(row) for row in rows], indent=1))
    return 1 if any(SMALTI in row.failures for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
