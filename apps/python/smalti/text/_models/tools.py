"""How a model writes tool calls, which is learnt by having its chat template write some.

Every format whose arguments are JSON is

    OPENING name MIDDLE arguments [BETWEEN name MIDDLE arguments]... CLOSING

such as `<call>{"name": "`, `", "arguments": `, `}</call><call>{"name": "` and `}</call>`.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from smalti._errors import InvalidInput
from smalti.text._models.template import ChatTemplate, Message
from smalti.text._models.tokenizer import MARK, Tokenizer

_NAME, _ANSWER = "probe_function", "probe_answer"
_ARGUMENTS = {"probe_key": "probe_value"}
_CALL = rf'{_NAME}((?:(?!{_NAME}).)*?)\{{\s*"probe_key":\s*"probe_value"\s*\}}'


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""


@dataclass(frozen=True)
class ToolFormat:
    """Its strings have their control tokens marked."""

    opening: str
    middle: str
    between: str | None
    """None if the template takes one call at a time."""
    closing: str
    trigger: str
    """The start of `opening`, unmarked, by which a call is recognised."""
    tokens: frozenset[int]
    """The control tokens in it."""

    def parse(self, text: str, names: Collection[str]) -> list[ToolCall]:
        """The whole calls of those tools, in a text that starts with the trigger."""
        middle = r"\s*".join(map(re.escape, "".join(self.middle.replace(MARK, "").split())))
        start = re.compile(rf"(?<![\w-])({'|'.join(map(re.escape, names))})\s*{middle}\s*(?=\{{)")
        calls, end = [], 0
        while found := start.search(text, end):
            try:
                _, end = json.JSONDecoder().raw_decode(text, found.end())
            except (ValueError, RecursionError):
                break
            calls.append(ToolCall(found[1], text[found.end() : end]))
        return calls


def _render_reply(template: ChatTemplate, **reply: object) -> str:
    key = {"type": "string", "description": "A key"}
    parameters = {"type": "object", "properties": {"probe_key": key}, "required": ["probe_key"]}
    function = {"name": _NAME, "description": "A function", "parameters": parameters}
    messages: list[Message] = [{"role": "user", "content": "Call"}, {"role": "assistant", **reply}]
    tools = [{"type": "function", "function": function}]
    try:
        return template.render(messages, tools, add_generation_prompt=False)
    except InvalidInput:
        return ""


def learn_tool_format(
    template: ChatTemplate, tokenizer: Tokenizer, stop_tokens: Collection[int]
) -> ToolFormat | None:
    """None if the template shows no tools, or does not put such calls in an answer's place."""
    before = _render_reply(template, content=_ANSWER).partition(_ANSWER)[0].rstrip()
    if _NAME not in before:
        return None
    stops = [MARK + text for text, id in tokenizer.controls.items() if id in stop_tokens]

    def written(count: int) -> str:
        """What the template writes for so many calls, in place of an answer."""
        function = {"name": _NAME, "arguments": _ARGUMENTS}
        call: dict[str, Any] = {"id": "call00000", "type": "function", "function": function}
        whole = _render_reply(template, content="", tool_calls=[call] * count)
        text = whole.removeprefix(before) if whole.startswith(before) else ""
        for stop in stops:
            text = text.partition(stop)[0]
        return text.strip()

    one = re.fullmatch(f"(.+?){_CALL}(.*)", written(1), re.DOTALL)
    if not one or one[0].count(_NAME) > 1:
        return None
    two = re.fullmatch(f".+?{_CALL}(.*?){_CALL}.*", written(2), re.DOTALL)
    opening, middle, closing = one.groups()
    between = two[2] if two else None
    control = re.compile(f"{MARK}({tokenizer.control_pattern})")
    first = control.match(opening)
    trigger = first[1] if first else re.split(rf"\s|{MARK}", opening)[0]
    tokens = frozenset(tokenizer.controls[it] for it in control.findall(one[0] + (between or "")))
    return ToolFormat(opening, middle, between, closing, trigger, tokens)
