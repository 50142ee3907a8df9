from collections.abc import Sequence
from dataclasses import dataclass, field

from smalti._errors import InvalidInput

HEADER_BYTES = 16 << 10
SLOWEST_BYTES_PER_SECOND = 100e3
"""Each so many bytes of a body add a second to `client_timeout`."""


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """Who may use the server, and what they may cost. The defaults are safe on loopback."""

    token: str | None = field(default=None, repr=False)
    """The bearer token that requests must have."""
    allowed_hosts: Sequence[str] = ()
    """The names that a Host header may have besides loopback's. "*" allows all."""
    max_body: int = 8 << 20
    max_memory: int = 256 << 20
    """For the bodies of all the requests under way."""
    client_timeout: float = 30
    request_timeout: float = 300

    def __post_init__(self) -> None:
        if isinstance(self.allowed_hosts, str):
            raise TypeError("allowed_hosts is a list of names, and not one string")
        for host in self.allowed_hosts:
            if host != "*" and ("*" in host or "/" in host):
                raise InvalidInput(
                    f"--allowed-host {host}: give one whole name, such as models.example.com, or *"
                )
        token = self.token
        if token is not None and not (token and all(" " < letter < "\x7f" for letter in token)):
            raise InvalidInput("a token is one word of ASCII")
