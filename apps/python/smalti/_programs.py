"""The wheel's commands, which hand the process over to the programs that it carries."""

import os
import signal
import sys
from pathlib import Path


def _become(name: str) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that would be inherited
    os.execv(Path(__file__).parent / "bin" / name, [name, *sys.argv[1:]])


def command_line() -> None:
    _become("smalti")


def server() -> None:
    _become("smalti-serve")
