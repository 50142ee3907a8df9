class Error(RuntimeError):
    """Raised as itself for a bug in Smalti, or a failure of the driver or the machine."""


class InvalidInput(Error, ValueError):
    """A model, an array or an option is wrong."""


class Unsupported(Error, NotImplementedError):
    """It is valid, and this version or this machine cannot run it."""


class PromptTooLong(InvalidInput):
    """A prompt leaves no room in the model's context for a token."""


class Overloaded(Error):
    """Too many requests are waiting. The same one may be accepted later."""
