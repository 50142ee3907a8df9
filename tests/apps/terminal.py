"""A program whose output goes to a terminal."""

import contextlib
import os
import pty
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).parents[2]
TIMER = re.compile(rb"\r[^\r]*, (\d+) s\x1b\[K")


def on_a_terminal(*words: object, once_timed: Callable[[], object] = lambda: None) -> bytes:
    """All that it shows. Calls `once_timed` when progress first appears, and expects status 0."""
    reader, writer = pty.openpty()
    shown, is_timed = b"", False
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/build/python"}
    with subprocess.Popen(
        map(str, words), stdout=writer, stderr=writer, env=environment
    ) as process:
        os.close(writer)
        with os.fdopen(reader, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while piece := screen.read(4096):  # It fails once the program has ended
                shown += piece
                if not is_timed and (is_timed := bool(TIMER.search(shown))):
                    once_timed()
    assert process.returncode == 0, shown
    assert b"0" not in TIMER.findall(shown)
    return shown


def hold_back(file: Path) -> Callable[[], object]:
    """Whoever reads the file then waits, until the result is called."""
    contents = file.read_bytes()
    file.unlink()
    os.mkfifo(file)
    return lambda: file.write_bytes(contents)
