"""The ways to run a case in Smalti."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import smalti
from models.command import DEFAULT_BINARY
from tests.differential.case import BFLOAT16, STRING, Case

BINARY = Path(os.environ.get("SMALTI_BINARY", DEFAULT_BINARY))
NARROWED = re.compile("Attention|Conv|Einsum|Gemm|GRU|LSTM|MatMul|RNN")


def threads_for(case: Case) -> int:
    """Schedules depend on the number, so it varies. Shrinking a case does not change it."""
    return 1 + case.opset % 3


@contextmanager
def on_disk(case: Case) -> Iterator[tuple[Path, list[str]]]:
    """The model's file, and the flags that give it its inputs."""
    with TemporaryDirectory() as folder:
        case.save(Path(folder), text=False)
        yield Path(folder, "model.onnx"), [f"--input={it}={folder}/{it}.pb" for it in case.feed]


def command(program: Path, *arguments) -> None:
    """Raises what the Python package would."""
    done = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        error = {2: smalti.InvalidInput, 3: smalti.Unsupported}.get(done.returncode, smalti.Error)
        raise error((done.stdout + done.stderr).strip() or f"status {done.returncode}")


@dataclass(frozen=True)
class Engine:
    device: str = "cpu"
    target: str | None = None  # A CPU whose code runs on this one, or a GPU to emulate
    precision: str = "fp32"

    @property
    def is_host(self) -> bool:
        return self.device == "cpu" and not self.target

    def precision_for(self, case: Case) -> str:
        """Only a model without products is asked for fewer bits, which must then change nothing."""
        narrowed = any(NARROWED.search(node.op_type) for node in case.model.graph.node)
        return "fp32" if narrowed else self.precision

    def run(self, case: Case) -> list[np.ndarray]:
        if not self.target:
            return self.run_model(case.model.SerializeToString(), case)
        return self.run_saved(case) if self.target.startswith("x86") else self.emulate(case)

    def run_model(self, model: bytes | Path, case: Case) -> list[np.ndarray]:
        session = smalti.InferenceSession(
            model, device=self.device, threads=threads_for(case), precision=self.precision_for(case)
        )
        return session.run(None, case.feed)

    def run_saved(self, case: Case) -> list[np.ndarray]:
        """With its sizes pinned, and its own inputs as the sample."""
        sizes = {name: "x".join(map(str, it.shape)) for name, it in case.feed.items() if it.ndim}
        flags = [f"--shape={name}={it}" for name, it in sizes.items()]
        with on_disk(case) as (model, _):
            flags += [f"--samples={model.parent}"] if case.feed else []
            saved, target = model.with_suffix(".smalti"), f"{self.target}:{threads_for(case)}"
            command(BINARY, "build", model, f"--target={target}", *flags, "-o", saved)
            return self.run_model(saved, case)

    def emulate(self, case: Case) -> list[np.ndarray]:
        types = [case.types()[it] for it in case.outputs]
        if STRING in types:
            return Engine().run(case)  # No GPU holds strings
        with on_disk(case) as (model, inputs):
            program, folder = BINARY.with_name("smalti_emulated"), model.parent
            flags = [f"--device={self.target}", f"--precision={self.precision_for(case)}"]
            command(program, "run", model, *flags, *inputs, "-o", folder)
            outputs = [np.load(folder / f"{it}.npy") for it in case.outputs]
        pairs = zip(outputs, types, strict=True)
        return [it.astype(dtype) if dtype == BFLOAT16 else it for it, dtype in pairs]

    def compare(self, case: Case, tolerance: float) -> str | None:
        """What is amiss, if the CPU is further from the interpreter than this, in relative L2."""
        flags = ["--device=cpu", f"--threads={threads_for(case)}", f"--tolerance={tolerance}"]
        with on_disk(case) as (model, inputs):
            try:
                command(BINARY, "compare", model, *inputs, *flags)
            except smalti.Error as error:
                return str(error)
        return None
