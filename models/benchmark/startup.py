"""Times the wait for a first answer, and for requests of new sizes, beside ONNX Runtime's.

    python -m models.benchmark.startup                every case
    python -m models.benchmark.startup piper yolo --requests 20

A start is from the import of the engine to its first answer. A stall is a request that takes over 3
times its steady time plus 20 ms. The saved engine is built, and the server warms up, from a few
other requests as samples, and both start with an empty cache. Exits with 1 if an answer is wrong,
or if the saved engine compiles anything.
"""

import argparse
import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from models import catalog, exporters, reference, zoo
from models.benchmark.serving import Client, serving
from models.benchmark.startup_worker import answer
from models.command import DEFAULT_BINARY
from models.samples import Tensors

Request = list[Tensors]
Random = np.random.Generator


@dataclass(frozen=True)
class Case:
    fetch: Callable[[], Path]
    draw: Callable[[Random], Request]
    tolerance: float = 1e-3
    past: str = ""  # How the names of its KV cache start
    detects: bool = False


def detector(name: str) -> Path:
    path = catalog.CACHE / "benchmark" / f"{name}.onnx"
    if not path.exists():
        from models import detectors  # needs PyTorch

        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(detectors.export(name), path)
    return path


def image(random: Random, *batch: int, multiple: int = 1) -> Request:
    sides = random.integers(256, 641, 2) // multiple * multiple
    return [{"image": random.random((*batch, 3, *sides), np.float32)}]


def sentence(random: Random) -> Request:
    length = int(random.integers(10, 120))
    phonemes, scales = random.integers(14, 130, (1, length)), np.array([0, 1, 0], np.float32)
    return [{"input": phonemes, "input_lengths": np.array([length]), "scales": scales}]


def passages(random: Random) -> Request:
    ids = random.integers(1000, 30000, (random.integers(1, 9), random.integers(4, 200)))
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}]


def empty_cache(past: str, layers: int, heads: int) -> Tensors:
    empty = np.zeros((1, heads, 0, 64), np.float32)
    return {f"{past}.{n}.{it}": empty for n in range(layers) for it in ("key", "value")}


SOUND = np.random.default_rng(0).standard_normal((1, 6, 1500, 64), np.float32)


def transcript(random: Random) -> Request:
    source = dict.fromkeys(empty_cache("source", 4, 6), SOUND)
    lengths = [int(random.integers(2, 40))] + [1] * int(random.integers(1, 6))
    feeds = [{"input_ids": random.integers(1000, 30000, (1, it))} | source for it in lengths]
    return [feeds[0] | empty_cache("past", 4, 6), *feeds[1:]]


def reply(random: Random) -> Request:
    """A prompt, and the step that gives the second token."""
    length = int(random.integers(4, 100))
    first, second = (
        {
            "input_ids": random.integers(1000, 30000, (1, new)),
            "attention_mask": np.ones((1, total), np.int64),
        }
        for new, total in ((length, length), (1, length + 1))
    )
    return [first | empty_cache("past_key_values", 30, 3), second]


CASES = {
    "yolo": Case(lambda: detector("yolo"), lambda it: image(it, 1, multiple=32), detects=True),
    "faster_rcnn": Case(lambda: detector("faster_rcnn"), image, detects=True),
    "piper": Case(lambda: zoo.fetch("piper") / "model.onnx", sentence, 1e-2),
    "whisper": Case(lambda: zoo.fetch("whisper_decoder") / "model.onnx", transcript, past="past"),
    "minilm_int8": Case(
        lambda: Path(zoo.download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")),
        passages,
        0.25,  # It quantises dynamically: ONNX Runtime, with and without fusions, differs by 0.12
    ),
    "smollm2_int4": Case(
        lambda: exporters.fetch("genai", "smollm2", "int4") / "model.onnx",
        reply,
        past="past_key_values",
    ),
}


@dataclass(frozen=True)
class Result:
    answers: list[list[Any]]
    start: float
    first_round: list[float]
    steady: list[float]

    def stalls(self) -> list[int]:
        pairs = enumerate(zip(self.first_round, self.steady, strict=True))
        return [index for index, (first, steady) in pairs if first > 3 * steady + 0.02]


@dataclass(frozen=True)
class Trial:
    """One case, and a folder for its caches, samples and saved engine."""

    name: str
    case: Case
    folder: Path
    threads: int

    @property
    def samples(self) -> Path:
        return self.folder / "served" / self.name / "1/model.samples"

    def run(self, engine: str, model: Path, requests: list[Request], cache: str) -> Result:
        given, wanted = self.folder / "requests.pickle", self.folder / "results.pickle"
        given.write_bytes(pickle.dumps(requests))
        worker = Path(__file__).with_name("startup_worker.py")
        words = worker, engine, model, given, wanted, self.threads, self.case.past
        self.call(cache, sys.executable, *words)
        answers, ((start,), first_round, steady) = pickle.loads(wanted.read_bytes())
        return Result(answers, start, first_round, steady)

    def call(self, cache: str, *words: object) -> None:
        environment = os.environ | {"SMALTI_CACHE_DIR": str(self.folder / cache)}
        subprocess.run(list(map(str, words)), env=environment, stdout=sys.stderr, check=True)

    def write_samples(self, requests: list[Request]) -> None:
        """A decoder's prompt and first step, with the KV cache that ONNX Runtime gives that."""
        session = onnxruntime.InferenceSession(self.case.fetch())
        names = [it.name for it in session.get_outputs()]
        self.samples.mkdir(parents=True)

        def run(feed: Tensors) -> Tensors:
            sample = self.samples / str(len(list(self.samples.iterdir())))
            sample.mkdir()
            for name, array in feed.items():
                np.save(sample / f"{name}.npy", array)
            return dict(zip(names, session.run(None, feed), strict=True))

        for request in requests:
            answer(run, request[:2], self.case.past)

    def run_saved(self, request: Request) -> tuple[Result, bool]:
        """Also tells whether it compiled, which leaves a trace in the cache."""
        engine = self.folder / "model.smalti"
        state = [f"--state={self.case.past}.*=present.*"] if self.case.past else []
        flags = "--device=cpu", f"--threads={self.threads}", f"--samples={self.samples}", *state
        self.call("building", DEFAULT_BINARY, "build", self.case.fetch(), "-o", engine, *flags)
        result = self.run("smalti", engine, [request], "saved")
        return result, any(it.is_file() for it in (self.folder / "saved").rglob("*"))

    def serve(self, requests: list[Request]) -> Result:
        """Its start is the time until it listens. It lists the stalls on the standard error."""
        model = self.case.fetch()
        for file in model.parent.glob(f"{model.name}*"):  # With its external data
            shutil.copy(file, self.samples.with_name("model.onnx" if file == model else file.name))
        program, start = DEFAULT_BINARY.with_name("smalti-serve"), time.perf_counter()
        limits = "--client-timeout=3600", "--max-compilations=1000000"  # A stall is to be timed
        flags = "--device=cpu", f"--threads={self.threads}", *limits
        with serving(
            program, self.folder / "served", *flags, cache=self.folder / "serving"
        ) as server:
            result = Result([], time.perf_counter() - start, [], [])
            client = Client(server, self.name)

            def timed(request: Request) -> tuple[list[Any], float]:
                start = time.perf_counter()
                outputs = answer(client.run, request, self.case.past)
                return [it.copy() for it in outputs], time.perf_counter() - start

            result.answers.append(timed(requests[0])[0])
            notes = []
            for request in requests[1:]:
                count, was_compiling = client.compilations(), compiles_in_background(server.pid)
                outputs, seconds = timed(request)
                result.answers.append(outputs)
                result.first_round.append(seconds)
                notes.append(
                    f"asked for {client.compilations() - count} compilations, and the background "
                    f"was {'busy' if was_compiling else 'idle'}"
                )
            while compiles_in_background(server.pid):
                time.sleep(0.1)
            result.steady.extend(timed(request)[1] for request in requests[1:])
        for index in result.stalls():
            times = f"{result.first_round[index]:.3f} s against {result.steady[index]:.3f}"
            print(
                f"{self.name}: request {index + 1} took {times}; it {notes[index]}", file=sys.stderr
            )
        return result


def compiles_in_background(pid: int) -> bool:
    """The thread for that has a lower priority, and ends when it has no work."""
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            if os.getpriority(os.PRIO_PROCESS, int(thread.name)) > os.getpriority(
                os.PRIO_PROCESS, pid
            ):
                return True
    return False


def error_of(case: Case, actual: list[Any], expected: list[Any]) -> float:
    if case.detects:  # Near ties may be in another order, so the numbers are compared sorted
        actual, expected = ([np.sort(it, None) for it in each] for each in (actual, expected))
    pairs = zip(actual, expected, strict=True)
    return max((reference.relative_l2(*it) for it in pairs if not np.array_equal(*it)), default=0)


def has_a_tie(case: Case, request: Request, expected: list[Any]) -> bool:
    """Whether rounding decides what is detected: ONNX Runtime finds other boxes in an image that
    differs by 1e-5, which is how far the two engines' scores differ."""
    session, random = onnxruntime.InferenceSession(case.fetch()), np.random.default_rng(0)
    image = request[0]["image"]
    for _ in range(64):
        nudged = (image * random.normal(1, 1e-5, image.shape)).astype(np.float32)
        if error_of(case, session.run(None, {"image": nudged}), expected) > case.tolerance:
            return True
    return False


def worst_error(
    trial: Trial, requests: list[Request], results: dict[str, Result], peer: Result
) -> float:
    """Lists on the standard error the answers that are wrong, and those that cannot be judged."""
    case, worst = trial.case, 0.0
    for way, result in results.items():
        for index, (actual, expected) in enumerate(zip(result.answers, peer.answers, strict=False)):
            error = error_of(case, actual, expected)
            if error > case.tolerance:
                is_tied = case.detects and has_a_tie(case, requests[index], expected)
                verdict = "has a tie, and is not judged" if is_tied else f"errs by {error:.1e}"
                print(f"{trial.name}: {way} answer {index} {verdict}", file=sys.stderr)
                error = 0 if is_tied else error
            worst = max(worst, error)
    return worst


def measure(trial: Trial, count: int, samples: int) -> bool:
    """Prints a row, and tells whether all went well."""
    case, model = trial.case, trial.case.fetch()
    random = np.random.default_rng(0)
    requests = [case.draw(random) for _ in range(count + 1)]
    random = np.random.default_rng(1)
    trial.write_samples([case.draw(random) for _ in range(samples)])

    peer = trial.run("onnxruntime", model, requests, "cache")
    cold = trial.run("smalti", model, requests, "cache")
    warm = trial.run("smalti", model, requests[:1], "cache")
    saved, compiled = trial.run_saved(requests[0])
    served = trial.serve(requests)

    results = {"cold": cold, "warm": warm, "saved": saved, "served": served}
    error = worst_error(trial, requests, results, peer)
    cells = [
        *(f"{it.start:.2f}" for it in (peer, cold, warm)),
        f"{saved.start:.2f}{', and compiled' if compiled else ''}",
        *(f"{sum(it):.1f}" for it in (peer.first_round, cold.first_round, cold.steady)),
        str(len(cold.stalls())),
        f"{max(cold.first_round, default=0):.2f}",
        f"{served.start:.1f}",
        str(len(served.stalls())),
        f"{max((served.first_round[it] for it in served.stalls()), default=0):.2f}",
        f"{error:.0e}",
    ]
    print(f"| {trial.name} | {' | '.join(cells)} |", flush=True)
    return not compiled and error <= case.tolerance


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m models.benchmark.startup",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--requests", type=int, default=200, help="after the first")
    parser.add_argument("--samples", type=int, default=3, help="requests to build and warm up from")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case named {', '.join(sorted(unknown))}")
    if args.samples < 1:
        parser.error("--samples must be at least 1")

    print(
        "| Case | ONNX Runtime's start, s | Empty cache | Warm cache | Saved engine "
        "| ONNX Runtime's requests, s | Smalti's | Once compiled | Stalls | Longest, s "
        "| The server's start, s | Its stalls | The worst, s | Error |"
    )
    print("|---|" + "--:|" * 13)
    passed = True
    for name in args.cases:
        with tempfile.TemporaryDirectory() as folder:
            trial = Trial(name, CASES[name], Path(folder), args.threads)
            passed &= measure(trial, args.requests, args.samples)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
