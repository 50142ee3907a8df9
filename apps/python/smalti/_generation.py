"""Generating tokens from a language model, for many requests at once."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from types import TracebackType
from typing import Literal, NamedTuple, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from smalti import _native
from smalti._errors import InvalidInput
from smalti._logging import shows_progress

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a token is chosen: by the mask, the penalties, temperature, top-k, top-p and min-p."""

    temperature: float = 1.0
    """Zero takes the likeliest token."""
    top_k: int = 0
    """Zero keeps all tokens."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    """Of the tokens in the prompt and the generated ones, as in Hugging Face's transformers."""
    presence_penalty: float = 0.0
    """This and the next count the generated tokens alone, as in OpenAI's API."""
    frequency_penalty: float = 0.0
    seed: int | None = None
    """Any integer; only its low 64 bits matter."""


class TokenEvent(NamedTuple):
    """A request's events come in order, and exactly its last one has a `finish_reason`."""

    request: int
    token: int | None
    """None only if the request was cancelled or failed. A stop token is reported too."""
    logprob: float | None
    """Of the model's own distribution, before any step of `Sampling`."""
    top_logprobs: list[tuple[int, float]]
    """Tokens and their log-probabilities, the likeliest first."""
    finish_reason: FinishReason | None
    error: str | None


class GeneratorStatistics(NamedTuple):
    running: int
    waiting: int
    pages_used: int
    """Those that running sequences hold. A page that is only kept for its prefix counts as free."""
    pages_total: int
    steps: int
    """This and the rest are totals since loading."""
    prompt_tokens: int
    prefix_hit_tokens: int
    """Those of `prompt_tokens` that were already in the KV cache."""
    generated_tokens: int
    preemptions: int


class GeneratorSizes(TypedDict, total=False):
    """The parameters of `Generator` that its code is compiled for, and a saved engine keeps."""

    context_length: int
    cache_tokens: int
    page_tokens: int
    max_sequences: int
    max_step_tokens: int
    fp8_cache: bool


class Generator:
    """An ONNX decoder, its paged KV cache, and a thread that runs it. Any thread may use it.

    `context_length` is the most tokens in a sequence, and `cache_tokens` the most in the KV cache
    for all sequences together; zero takes the default. `max_sequences` run at once, in steps of up
    to `max_step_tokens` tokens, and `max_waiting` more may wait.

    `model` may be an engine that was saved for a generator. Each size that is left at its default
    then takes the engine's value.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        precision: str | None = None,
        threads: int = 0,
        context_length: int = 0,
        cache_tokens: int = 0,
        page_tokens: int = 16,
        max_sequences: int = 64,
        max_step_tokens: int = 512,
        max_waiting: int = 1024,
        prefix_caching: bool = True,
        fp8_cache: bool = False,
    ) -> None:
        limits = {
            "context_length": context_length,
            "cache_tokens": cache_tokens,
            "page_tokens": page_tokens,
            "max_sequences": max_sequences,
            "max_step_tokens": max_step_tokens,
            "max_waiting": max_waiting,
            "fp8_cache": fp8_cache,
        }
        self._native = _native.Generator.load(
            model, device, precision or "", threads, limits, bool(prefix_caching), shows_progress()
        )

    @property
    def context_length(self) -> int:
        return self._native.context_length()

    @property
    def vocabulary_size(self) -> int:
        """The number of logits, which may be more than the tokenizer has tokens."""
        return self._native.vocabulary_size()

    @property
    def device(self) -> str:
        return self._native.device()

    def device_failure(self) -> str:
        """Why the GPU can run nothing more in this process; empty while it can."""
        return self._native.device_failure()

    def statistics(self) -> GeneratorStatistics:
        return GeneratorStatistics(*self._native.statistics())

    def submit(
        self,
        prompt: Iterable[int],
        sampling: Sampling | None = None,
        *,
        max_tokens: int | None = None,
        stop_tokens: Iterable[int] = (),
        logprobs: int | None = None,
        masked: bool = False,
    ) -> int:
        """Starts a request and returns its id at once.

        It ends after `max_tokens`, at a stop token, or when it fills the context. With `logprobs`,
        each event has its token's log-probability and that many of the likeliest tokens, up to 20.
        Each token of a `masked` request, the first included, waits for `set_mask`.

        Raises `PromptTooLong`, `Overloaded`, or `InvalidInput` for any other fault.
        """
        settings = asdict(sampling or Sampling()) | {"max_tokens": max_tokens, "logprobs": logprobs}
        if isinstance(settings["seed"], int):
            settings["seed"] %= 2**64
        return self._native.submit(prompt, stop_tokens, settings, bool(masked))

    def wait(self, timeout: float | None = None) -> list[TokenEvent]:
        """Takes the events of all requests, once there are any. It does not hold the GIL.

        Returns none if `timeout` seconds pass first, or if it is closed and has no more.
        """
        return [TokenEvent(*event) for event in self._native.wait(timeout)]

    def cancel(self, request: int) -> None:
        """Ends a request, with an event, and frees its pages. Does nothing if it has finished."""
        self._native.cancel(request)

    def set_mask(self, request: int, mask: bytes | NDArray[np.int32] | NDArray[np.uint32]) -> None:
        """Gives a masked request the tokens that its next one may be.

        Token t is allowed if bit t % 32 of word t // 32 is set, as in llguidance's bitmasks. Tokens
        beyond the last word are not. Call it after `submit`, and after each event that has no
        `finish_reason`. It copies the mask, and does nothing to a request that has finished.
        """
        if isinstance(mask, np.ndarray) and mask.dtype not in (np.int32, np.uint32):
            raise InvalidInput(f"a token mask has 32-bit words, not {mask.dtype}")
        self._native.set_mask(request, mask if isinstance(mask, bytes) else mask.tobytes())

    def close(self) -> None:
        """Cancels every request, ends the thread and wakes `wait`."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()
