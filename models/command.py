"""Drives the `smalti` command line."""

import json
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from models.reference import relative_l2
from models.samples import Tensors

DEFAULT_BINARY = Path(__file__).parents[1] / "build/bin/smalti"


class CommandError(Exception):
    """`smalti` failed or ran out of time."""


@dataclass(frozen=True)
class Smalti:
    """A model, its input files and the flags that every subcommand shares."""

    binary: Path
    model: Path
    inputs: dict[str, Path]
    flags: list[str] = field(default_factory=list)
    timeout: float = 600
    log: Path | None = None  # each command and all it prints is appended here

    def error(self, expected: Tensors, *flags: str) -> float:
        """Runs the model once; returns the largest relative L2 error among its outputs."""
        with tempfile.TemporaryDirectory() as folder:
            self.call("run", "-o", folder, *flags)
            files = {name: Path(folder, f"{name.replace('/', '_')}.npy") for name in expected}
            if missing := [name for name, file in files.items() if not file.exists()]:
                raise CommandError(f"run wrote no file for {', '.join(missing)}")
            return max(relative_l2(np.load(files[name]), expected[name]) for name in expected)

    def bench(self, *flags: str) -> dict[str, float]:
        """The figures of `bench --json`."""
        printed = self.call("bench", "--json", *flags)
        try:
            figures: dict[str, float] = json.loads(printed)
        except json.JSONDecodeError as error:
            raise CommandError(f"bench printed no JSON: {printed[:200]}") from error
        return figures

    def call(self, subcommand: str, *flags: str) -> str:
        """Returns what the subcommand printed on its standard output."""
        command = [str(self.binary), subcommand, str(self.model), *self.flags, *flags]
        for name, file in self.inputs.items():
            command += ["-i", f"{name}={file}"]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=self.timeout, check=False
            )
        except subprocess.TimeoutExpired as error:
            raise CommandError(f"{subcommand} took over {self.timeout:g} s") from error
        if self.log is not None:
            with self.log.open("a") as log:
                log.write(f"$ {' '.join(command)}\n{done.stdout}{done.stderr}\n")
        if done.returncode != 0:
            message = done.stderr.strip()[-500:]
            raise CommandError(f"{subcommand} exited with {done.returncode}: {message}")
        return done.stdout


def read_tensor(file: Path) -> NDArray[Any]:
    """An input file: .pb or .npy."""
    if file.suffix == ".pb":
        return onnx.numpy_helper.to_array(onnx.load_tensor(file))
    return np.asarray(np.load(file, mmap_mode="r"))


def shape_flags(inputs: dict[str, Path]) -> list[str]:
    """The `--shape` flags that pin a model to its input files' shapes."""
    flags = []
    for name, file in inputs.items():
        flags += ["--shape", f"{name}={'x'.join(map(str, read_tensor(file).shape))}"]
    return flags
