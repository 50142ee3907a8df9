"""Runs one case in Smalti, and hears the witnesses."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

import smalti
from tests.differential.case import Case, is_float
from tests.differential.engine import Engine
from tests.differential.judge import complaint, enclose
from tests.differential.judge.bounds import Bounds, absolute, rounded
from tests.differential.judge.defects import onnxruntime_defect
from tests.differential.judge.witnesses import Declined, run_onnxruntime


class Verdict(Enum):
    RIGHT = "right"
    DISPUTED = "disputed"  # Right by the standard, but ONNX Runtime's answer is not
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


def examine(case: Case, outputs: list[np.ndarray]) -> tuple[dict[str, Bounds], list[str]]:
    """The bounds of the outputs, and a complaint of each that is outside them."""
    observed = dict(zip(case.outputs, outputs, strict=True))
    allowed = enclose(case, observed)
    complaints = (complaint(name, observed[name], it) for name, it in allowed.items())
    return allowed, list(filter(None, complaints))


def interpreter_objection(case: Case, engine: Engine) -> str | None:
    """The interpreter must be within the bounds too, so it is no further off than they are wide."""
    allowed, tolerance = enclose(case, {}), 1e-30
    for it in allowed.values():
        if not it.known.all():
            tolerance = max(tolerance, relative_width(it))
    if len(allowed) < len(case.outputs) or tolerance > 0.1:
        return None
    return engine.compare(case, tolerance)


def relative_width(allowed: Bounds) -> float:
    """The largest relative L2 distance between two right results."""
    if not is_float(allowed.dtype):
        return np.inf
    stored = allowed.map(lambda it: rounded(it, allowed.dtype))
    width = np.where(stored.known, 0, stored.high - stored.low)
    least = np.nan_to_num(absolute(stored).low, posinf=0)
    peak = least.max()  # Without it the squares of float64 overflow
    return np.nan_to_num(np.linalg.norm(width / peak) / np.linalg.norm(least / peak), nan=np.inf)


def judge(case: Case, outputs: list[np.ndarray], engine: Engine) -> Outcome:
    allowed, complaints = examine(case, outputs)
    if not complaints and engine.is_host and (objection := interpreter_objection(case, engine)):
        return Outcome(Verdict.WRONG, f"against the interpreter, {objection}")
    try:
        if reason := onnxruntime_defect(case):
            raise Declined(reason)
        _, objections = examine(case, run_onnxruntime(case.model, case.feed))
        testimony = f"in ONNX Runtime, {objections[0]}" if objections else "ONNX Runtime is right"
    except Declined:
        objections, testimony = [], "ONNX Runtime cannot say"
    if complaints:
        return Outcome(Verdict.WRONG, f"{complaints[0]}; {testimony}")
    if objections:
        return Outcome(Verdict.DISPUTED, testimony)
    return Outcome(Verdict.RIGHT if allowed else Verdict.UNJUDGED)


def try_case(case: Case, engine: Engine) -> Outcome:
    try:
        outputs = engine.run(case)
    except (smalti.InvalidInput, smalti.Unsupported) as error:
        return Outcome(Verdict.REFUSED, str(error))
    except smalti.Error as error:
        return Outcome(Verdict.ERROR, str(error))
    with np.errstate(all="ignore"):
        return judge(case, outputs, engine)
