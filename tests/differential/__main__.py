"""Runs random ONNX models in Smalti, and checks each answer."""

import argparse
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.differential.case import Case
from tests.differential.engine import Engine
from tests.differential.generate import generate
from tests.differential.shrink import shrink
from tests.differential.trial import FAILURES, Outcome, Verdict
from tests.differential.worker import Worker


def seeds_of(text: str) -> range:
    first, _, end = text.partition("-")
    return range(int(first), int(end) if end else int(first) + 1)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    add = parser.add_argument
    add("--seeds", type=seeds_of, default="0-1000", help="N, or FIRST-END without END itself")
    add("--only", metavar="SUBJECT", help="draw only this operator or pattern, or `graph`")
    add("--replay", type=Path, metavar="FOLDER", help="try a saved case in place of any seeds")
    add("--jobs", type=int, default=1)
    add("--device", default="cpu")
    add("--target", help="x86-64-v3 and the like from saved engines, or a GPU in the emulator")
    add("--precision", default="fp32", help="for models without products, which it must not change")
    add("--save", type=Path, default="build/differential", help="where failing cases go")
    add("--shrink", type=int, default=20, metavar="N", help="shrink the first N failures")
    add("--timeout", type=float, default=120, help="seconds after which a case has hung")
    add("--verbose", action="store_true", help="also print refusals and disputes")
    return parser.parse_args()


class Campaign:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.engine = Engine(arguments.device, arguments.target, arguments.precision)
        self.seeds: Iterator[int] = iter(arguments.seeds)
        self.shrinks = iter(range(arguments.shrink))
        self.start, self.stopped = time.monotonic(), False
        self.verdicts: list[Verdict] = []
        self.subjects: dict[Verdict, Counter] = {it: Counter() for it in Verdict}

    def work(self) -> None:
        worker = Worker(self.engine, self.arguments.timeout)
        try:
            while not self.stopped and (seed := next(self.seeds, None)) is not None:
                outcome = worker.attempt((seed, self.arguments.only))
                self.verdicts.append(outcome.verdict)
                if outcome.verdict != Verdict.RIGHT:
                    self.report(worker, seed, outcome)
                if (seed - self.arguments.seeds.start) % 500 == 499:
                    print(self.tally(), flush=True)
        finally:
            worker.stop()

    def report(self, worker: Worker, seed: int, outcome: Outcome) -> None:
        case, verdict = generate(seed, self.arguments.only), outcome.verdict
        self.subjects[verdict][case.model.graph.name] += 1
        if verdict not in FAILURES and not self.arguments.verbose:
            return
        if (
            verdict in (Verdict.WRONG, Verdict.ERROR, Verdict.CRASH)
            and next(self.shrinks, None) is not None
        ):
            case = shrink(
                case, lambda it: not self.stopped and worker.attempt(it).verdict == verdict
            )
            outcome = worker.attempt(case)
        case.save(self.arguments.save / str(seed))
        print(f"seed {seed} {verdict.value}: {describe(case)}: {outcome.detail[:600]}", flush=True)

    def stop(self, *signal_and_frame) -> None:
        """The seeds that have begun are finished, and then summarised."""
        self.stopped = True

    def tally(self) -> str:
        counts, seconds = Counter(self.verdicts), time.monotonic() - self.start
        parts = ", ".join(f"{counts[it]} {it.value}" for it in Verdict if counts[it])
        failed = sum(counts[it] for it in FAILURES)
        done = f"{counts.total()} of {len(self.arguments.seeds)} seeds in {seconds:.0f} s"
        saved = f", saved in {self.arguments.save}" if failed else ""
        return f"{done}: {parts}; {failed} failed{saved}"

    def summarise(self) -> None:
        for verdict, subjects in self.subjects.items():
            if subjects:
                common = ", ".join(f"{name} {count}" for name, count in subjects.most_common(15))
                print(f"{verdict.value}: {common}{', ...' * (len(subjects) > 15)}")
        print(self.tally())


def describe(case: Case) -> str:
    graph = case.model.graph
    types = sorted({it.dtype.name for it in case.feed.values()})
    operators = " ".join(node.op_type for node in graph.node)
    return f"{graph.name} ({operators}; opset {case.opset}; {' '.join(types)})"


def main() -> int:
    arguments = parse_arguments()
    campaign = Campaign(arguments)
    if arguments.replay:
        worker = Worker(campaign.engine, arguments.timeout)
        outcome = worker.attempt(Case.load(arguments.replay))
        worker.stop()
        print(outcome.verdict.value, outcome.detail)
        return outcome.verdict in FAILURES
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, campaign.stop)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for job in [pool.submit(campaign.work) for _ in range(arguments.jobs)]:
            job.result()
    campaign.summarise()
    return campaign.stopped or any(it in FAILURES for it in campaign.verdicts)


if __name__ == "__main__":
    with TemporaryDirectory() as cache:  # So that these kernels do not push the user's out
        os.environ["SMALTI_CACHE_DIR"] = cache
        sys.exit(main())
