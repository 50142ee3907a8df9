from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from smalti._arguments import Precision

Pooling = Literal["mean", "cls", "last", "max"]

DEFAULT_MOST_TOKENS = 16384


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How models are loaded. Each field is the smalti-text flag of the same name."""

    device: str = "auto"
    precision: Precision | None = None
    threads: int = 0
    deterministic: bool = False
    """Whether each text runs alone and on its own code, so that no request affects another."""
    pooling: Pooling | None = None
    """For an embedding model, in place of the one that its files give."""
    chat_template: Path | None = None
    """A Jinja file, in place of the model's own template."""
    context_length: int = 0
    """The most tokens in a sequence. Zero takes the model's, up to `cache_tokens` or 16,384."""
    cache_tokens: int = 0
    """The tokens in the KV cache for all sequences together. Zero takes the generator's default."""
    fp8_cache: bool = False
    """Whether the KV cache holds float8, in half the memory and with less accuracy."""
    max_sequences: int = 64
    max_step_tokens: int = 512
    max_queue: int = 1024
    """The most requests that may wait for one model."""
