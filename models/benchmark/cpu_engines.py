"""Smalti and its peers on the CPU, each holding one model in a process of its own."""

import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
from numpy.typing import NDArray

from models.benchmark import cpu_worker
from models.command import CommandError, read_tensor

SMALTI = "smalti"


def installed_peers() -> list[str]:
    return [peer for peer in cpu_worker.PEERS if importlib.util.find_spec(peer)]


@dataclass(frozen=True)
class Job:
    model: Path
    inputs: dict[str, Path]
    threads: int
    precision: str = "fp32"

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Of the inputs' named dimensions, to which every engine is pinned."""
        ports = onnx.load(self.model, load_external_data=False).graph.input
        return {
            dimension.dim_param: size
            for port in ports
            if port.name in self.inputs
            for dimension, size in zip(
                port.type.tensor_type.shape.dim,
                read_tensor(self.inputs[port.name]).shape,
                strict=False,
            )
            if dimension.dim_param not in ("", "?")  # Paddle2ONNX calls any free dimension "?"
        }


class Engine:
    """A process that has run its model once. Between rounds it is stopped, so that its spinning
    threads take no core from the others."""

    def __init__(
        self, name: str, job: Job, timer: Path | None = None, cache: Path | None = None
    ) -> None:
        """`name` is SMALTI, which needs `timer`, or a peer's."""
        self.name = name
        self._folder = tempfile.TemporaryDirectory()
        folder = Path(self._folder.name)
        command: list[str | Path] = [sys.executable, cpu_worker.__file__, name]
        if timer:
            command = [timer.absolute()]
        command += [job.model, str(job.threads), job.precision, folder]
        for position, (input_name, file) in enumerate(job.inputs.items()):
            np.save(folder / f"input{position}.npy", read_tensor(file))
            command += [input_name, folder / f"input{position}.npy"]
        (folder / "sizes.json").write_text(json.dumps(job.sizes))
        environment = os.environ | ({"SMALTI_CACHE_DIR": str(cache)} if cache else {})
        start = time.perf_counter()
        with (folder / "errors").open("w") as errors:
            self._process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=environment,
                text=True,
            )
        try:
            _, *interpreter = self._read().split()
            self.start_seconds = time.perf_counter() - start  # from the process's to the answer
            self._interpreter_bytes = sum(map(int, interpreter))
            self.median_seconds(0)  # by now it has written its outputs
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._folder.cleanup()

    def output(self, position: int) -> NDArray[Any]:
        return np.asarray(np.load(Path(self._folder.name, f"{position}.npy")))

    def median_seconds(self, seconds: float) -> float:
        """Of the runs, one at least, in that much time."""
        self._process.send_signal(signal.SIGCONT)
        print(seconds, file=self._process.stdin, flush=True)
        median = float(self._read())
        self._process.send_signal(signal.SIGSTOP)
        return median

    def peak_bytes(self) -> int:
        """The most that was ever resident, less a peer's Python and NumPy."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        peak = re.search(r"VmHWM:\s*(\d+) kB", status)
        return int(peak[1]) * 1024 - self._interpreter_bytes if peak else 0

    def _read(self) -> str:
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return str(line)
        message = Path(self._folder.name, "errors").read_text().strip()[-300:]
        raise CommandError(f"{self.name} exited with {self._process.wait()}: {message}")
