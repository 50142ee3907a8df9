"""ONNX Runtime's side of models.benchmark.shipped, in a process of its own.

    python -m models.benchmark.shipped_peer MODEL THREADS FOLDER...

It is charged neither for Python nor for its own import: the time is from the creation of the
session, and the memory is what the process gained after NumPy was imported.
"""

import re
import sys
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def status_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def main(model: str, threads: str, *folders: str) -> None:
    before = status_bytes("VmRSS")
    from models import reference

    start = time.monotonic()
    session = reference.open_session(Path(model), int(threads))
    first = 0.0
    carried: dict[str, NDArray[np.float32]] = {}
    for folder in map(Path, folders):
        inputs = {it.name: np.load(folder / f"{it.name}.npy") for it in session.get_inputs()}
        outputs = reference.run(session, inputs | carried)
        first = first or time.monotonic() - start
        if "stateN" in outputs:
            carried["state"] = outputs.pop("stateN")
        for name, value in outputs.items():
            np.save(folder / f"{name}.peer.npy", value)
    print(first, status_bytes("VmHWM") - before)


if __name__ == "__main__":
    main(*sys.argv[1:])
