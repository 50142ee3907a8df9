"""ONNX Runtime's log levels, of which Smalti heeds one thing: whether to show progress."""

_WARNING = 2
_default_severity = _WARNING


def set_default_logger_severity(level: int) -> None:
    """From 3, which is for errors alone, no progress is shown on a terminal."""
    global _default_severity
    _default_severity = level


def set_default_logger_verbosity(level: int) -> None:
    """Smalti has no verbose log."""


def shows_progress(severity: int = -1) -> bool:
    """A negative severity stands for the default one."""
    return (_default_severity if severity < 0 else severity) <= _WARNING
