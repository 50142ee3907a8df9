"""The GPU peers' times: measured by a process per case, side by side, or read from a record."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from models.benchmark.cases import Case

PEERS = ("eager", "tf32", "fused", "compiled")

Times = dict[str, float]  # milliseconds by peer

_RECORD = json.loads(Path(__file__).with_name("recorded_peers.json").read_text())
RECORDED_ON: str = _RECORD["measured_on"]


def _type_of(precision: str) -> str:
    return "fp32" if precision in ("fp32", "tf32") else "fp16"


def recorded(case: Case, precision: str = "fp16") -> Times:
    return dict(_RECORD["milliseconds"][_type_of(precision)].get(str(case), {}))


def measure(
    cases: list[Case], precision: str, peers: list[str], logs: Path, seconds: float
) -> dict[Case, Times]:
    """Gives up on whatever is unfinished after `seconds`, and keeps the rest."""
    compile_threads = max(2, 2 * len(os.sched_getaffinity(0)) // len(cases))
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": str(compile_threads)}
    deadline = time.monotonic() + seconds
    log_of = {case: logs / f"{case.file_name}.pytorch.txt" for case in cases}
    workers = {}
    try:
        for case in cases:
            module = "models.benchmark.pytorch_worker"
            command = [sys.executable, "-m", module, str(case), str(logs / "gpu.lock")]
            command += [_type_of(precision), *peers]
            with log_of[case].open("w") as log:
                workers[case] = subprocess.Popen(
                    command, stdout=log, stderr=log, env=environment, process_group=0
                )
        for case, worker in workers.items():
            try:
                if worker.wait(max(0, deadline - time.monotonic())) != 0:
                    print(f"{case}: PyTorch failed; see {log_of[case]}", file=sys.stderr)
            except subprocess.TimeoutExpired:
                print(f"{case}: PyTorch was unfinished after {seconds:g} s", file=sys.stderr)
    finally:
        for worker in workers.values():
            if worker.poll() is None:
                os.killpg(worker.pid, signal.SIGKILL)  # with its compiler processes
                worker.wait()
    return {case: _read_times(log) for case, log in log_of.items()}


def _read_times(log: Path) -> Times:
    lines = (line.split() for line in log.read_text().splitlines())
    return {words[0]: float(words[1]) for words in lines if len(words) == 2 and words[0] in PEERS}
