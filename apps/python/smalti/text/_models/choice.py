"""One sequence's tokens, as they become text, log-probabilities and tool calls."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

import llguidance

from smalti._generation import Sampling, TokenEvent
from smalti.text._models.detokenizer import Detokenizer, StopScanner, Vocabulary
from smalti.text._models.tools import ToolCall, ToolFormat


@dataclass(frozen=True, kw_only=True)
class Prompt:
    tokens: list[int]
    is_chat: bool = False
    """Whether the model starts a reply, and does not continue a text."""
    matcher: llguidance.LLMatcher | None = None
    tool_format: ToolFormat | None = None
    tool_names: Collection[str] = ()
    parallel_calls: bool = True


@dataclass(frozen=True, kw_only=True)
class Wishes:
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    logprobs: int | None = None
    ignore_eos: bool = False


class Choice:
    def __init__(self, index: int, prompt: Prompt, wishes: Wishes, vocabulary: Vocabulary) -> None:
        self.index = index
        self.tokens = 0
        self.finish_reason: Literal["stop", "length", "tool_calls"] | None = None
        self.calls: list[ToolCall] = []
        """Once it has finished."""
        self._prompt = prompt
        form = prompt.tool_format
        shown = form.tokens if form else ()
        self._detokenizer = Detokenizer(vocabulary, starts=prompt.is_chat, shown=shown)
        self._stops = StopScanner(wishes.stop) if wishes.stop else None
        self._trigger = StopScanner([form.trigger]) if form else None
        self._text: list[str] = []
        self._scored: list[tuple[TokenEvent, int]] = []
        self._offset = 0

    def add(self, event: TokenEvent) -> None:
        assert event.token is not None
        self.tokens += 1
        text = ""
        if event.finish_reason != "stop":
            text = self._detokenizer.add(event.token)
            if event.logprob is not None:
                self._scored.append((event, self._offset))
                self._offset += len(text)
        if event.finish_reason:
            text += self._detokenizer.flush()
            self.finish_reason = "stop" if event.finish_reason == "stop" else "length"
        if self._stops:
            text = self._stops.add(text)
            if self._stops.found:
                self.finish_reason = "stop"
            elif self.finish_reason:
                text += self._stops.flush()
        if self._trigger:
            text = self._trigger.add(text)
            if self.finish_reason:
                text += self._take_calls(self._trigger.flush())
        self._text.append(text)

    def _take_calls(self, text: str) -> str:
        """Returns the text if it holds no call after all."""
        prompt = self._prompt
        assert prompt.tool_format
        calls = prompt.tool_format.parse(text, prompt.tool_names)
        self.calls = calls if prompt.parallel_calls else calls[:1]
        if calls and self.finish_reason == "stop":
            self.finish_reason = "tool_calls"
        return "" if calls else text

    def take(self) -> tuple[str, list[tuple[TokenEvent, int]]]:
        """What is new: the text, and any tokens with log-probabilities, each with its offset."""
        taken = "".join(self._text), self._scored
        self._text, self._scored = [], []
        return taken
