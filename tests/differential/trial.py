"""Runs one case in Smalti, and hears the witnesses."""

import subprocess
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import smalti
from tests.differential.case import Case, is_float
from tests.differential.judge import complaint, enclose
from tests.differential.judge.bounds import Bounds
from tests.differential.judge.defects import onnxruntime_defect
from tests.differential.judge.witnesses import Declined, run_onnxruntime


class Verdict(Enum):
    RIGHT = "right"
    DISPUTED = "disputed"  # Right by one of the standard and ONNX Runtime, which disagree
    UNJUDGED = "unjudged"  # No witness can say
    REFUSED = "refused"
    WRONG = "wrong"
    ERROR = "error"
    CRASH = "crash"
    HANG = "hang"
    BROKEN = "broken"  # The generator or the judge failed


FAILURES = (Verdict.WRONG, Verdict.ERROR, Verdict.CRASH, Verdict.HANG, Verdict.BROKEN)


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    detail: str = ""


@dataclass(frozen=True)
class Engine:
    """How to run Smalti."""

    binary: Path
    device: str = "cpu"
    target: str | None = None

    def command(self, *arguments) -> subprocess.CompletedProcess:
        return subprocess.run(
            [self.binary, *arguments], capture_output=True, text=True, check=False
        )

    def run(self, case: Case) -> list[np.ndarray]:
        threads = 1 + len(case.model.graph.node) % 3  # Schedules depend on it
        options = {"device": self.device, "threads": threads}
        if not self.target:
            return smalti.InferenceSession(case.model.SerializeToString(), **options).run(
                None, case.feed
            )
        with TemporaryDirectory() as name:
            model, saved = Path(name, "model.onnx"), Path(name, "model.smalti")
            model.write_bytes(case.model.SerializeToString())
            shapes = [
                f"--shape={name}={'x'.join(map(str, it.shape))}"
                for name, it in case.feed.items()
                if it.ndim
            ]
            built = self.command(
                "build", model, "--device=cpu", "--target", self.target, *shapes, "-o", saved
            )
            if built.returncode:
                errors = {2: smalti.InvalidInput, 3: smalti.Unsupported}
                raise errors.get(built.returncode, smalti.Error)(
                    built.stderr.strip() or "smalti build crashed"
                )
            return smalti.InferenceSession(saved, **options).run(None, case.feed)


def examine(case: Case, outputs: list[np.ndarray]) -> tuple[dict[str, Bounds], dict[str, str]]:
    """The bounds of the outputs, and a complaint of each that is outside them."""
    observed = dict(zip(case.outputs, outputs, strict=True))
    allowed = enclose(case, observed)
    complaints = {name: complaint(name, observed[name], it) for name, it in allowed.items()}
    return allowed, {name: it for name, it in complaints.items() if it}


def alike(ours: np.ndarray, theirs: np.ndarray, allowed: Bounds) -> bool:
    """Whether two results are as close as two right ones would be."""
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    centre = Bounds.of(theirs)
    if is_float(ours.dtype):
        width = np.nan_to_num(allowed.high - allowed.low)
        width = width if width.shape == ours.shape else np.median(width) if width.size else 0
        centre = Bounds(centre.low - width, centre.high + width, ours.dtype)
    same_shape = allowed.shape == ours.shape
    return bool((centre.admits(ours) | (same_shape and allowed.admits(ours))).all())


def judge(case: Case, outputs: list[np.ndarray]) -> Outcome:
    allowed, complaints = examine(case, outputs)
    try:
        if reason := onnxruntime_defect(case):
            raise Declined(reason)
        theirs = run_onnxruntime(case.model, case.feed)
    except Declined:
        theirs = None
    for name, ours, their in zip(
        case.outputs, outputs, theirs or [None] * len(outputs), strict=True
    ):
        if name in complaints and (their is None or not alike(ours, their, allowed[name])):
            return Outcome(Verdict.WRONG, complaints[name])
    if complaints:
        return Outcome(Verdict.DISPUTED, f"as in ONNX Runtime, {next(iter(complaints.values()))}")
    if theirs and (objections := examine(case, theirs)[1]):
        return Outcome(
            Verdict.DISPUTED, f"in ONNX Runtime alone, {next(iter(objections.values()))}"
        )
    return Outcome(Verdict.RIGHT if allowed else Verdict.UNJUDGED)


def try_case(case: Case, engine: Engine) -> Outcome:
    try:
        outputs = engine.run(case)
    except (smalti.InvalidInput, smalti.Unsupported) as error:
        return Outcome(Verdict.REFUSED, str(error))
    except smalti.Error as error:
        return Outcome(Verdict.ERROR, str(error))
    with np.errstate(all="ignore"):
        return judge(case, outputs)
