"""Grammars, in llguidance's Lark, that hold a reply to a JSON schema or to its tools' schemas."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import llguidance

from smalti._errors import InvalidInput
from smalti.text._models.detokenizer import Vocabulary
from smalti.text._models.tokenizer import MARK
from smalti.text._models.tools import ToolFormat

Schema = Mapping[str, Any]

# With free white space, a model that is at a loss writes it without end.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    strict: bool = False
    """Whether every keyword of `parameters` must be enforced, even if the call is not forced."""

    def described(self) -> dict[str, Any]:
        """As chat templates expect it."""
        about = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": about}


def _json(schema: Schema, *, strict: bool) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': {**_STYLE, 'lenient': not strict}})}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _literal(text: str, vocabulary: Vocabulary) -> str:
    """Of a text whose control tokens are marked."""
    tokenizer = vocabulary.tokenizer
    parts = re.split(f"{MARK}({tokenizer.control_pattern})", text)  # Text and tokens in turn

    def spell(part: str, is_token: bool) -> str:
        if is_token and vocabulary.guide.is_special_token(tokenizer.controls[part]):
            return f"<[{tokenizer.controls[part]}]>"
        return _quoted(part)

    return " ".join(spell(part, index % 2 == 1) for index, part in enumerate(parts) if part)


def _call_rules(
    vocabulary: Vocabulary, form: ToolFormat, tools: Sequence[Tool], *, several: bool
) -> list[str]:
    """`calls` is `trigger` and then `rest`."""
    is_token = form.opening.startswith(MARK)
    trigger = form.opening[: len(form.trigger) + is_token * len(MARK)]
    opening = _literal(form.opening.removeprefix(trigger), vocabulary)
    has_more = several and form.between is not None
    more = f"({_literal(form.between or '', vocabulary)} call)*" if has_more else ""
    names = (_literal(tool.name + form.middle, vocabulary) for tool in tools)
    schemas = (_json({"type": "object", **it.parameters}, strict=it.strict) for it in tools)
    return [
        "calls: trigger rest",
        f"trigger: {_literal(trigger, vocabulary)}",
        f"rest: {opening} call {more} {_literal(form.closing, vocabulary)}",
        f"call: {' | '.join(f'{name} arguments_{index}' for index, name in enumerate(names))}",
        *(f"arguments_{index}: {schema}" for index, schema in enumerate(schemas)),
    ]


def _free_rules(vocabulary: Vocabulary, form: ToolFormat) -> list[str]:
    """Any text, which can have the trigger only as the start of valid calls."""
    tokenizer, is_special = vocabulary.tokenizer, vocabulary.guide.is_special_token
    # To llguidance these are not text, though a reply shows them: <think>, for one.
    shown = [it for it in tokenizer.added - tokenizer.special - form.tokens if is_special(it)]
    before = f"(TEXT <[{','.join(map(str, sorted(shown)))}]>)*" if shown else ""
    rules = [r"ANY: /(.|\n)*/", f"TEXT: ANY & ~(ANY {_quoted(form.trigger)} ANY)"]
    if form.opening.startswith(MARK) and is_special(tokenizer.controls[form.trigger]):
        return [f"start: {before} TEXT calls?", *rules]
    start = f"start: {before} (TEXT | up_to_trigger rest)"
    return [start, f"up_to_trigger[lazy]: ANY {_quoted(form.trigger)}", *rules]


def reply_grammar(
    vocabulary: Vocabulary,
    schema: Schema | None,
    form: ToolFormat | None = None,
    tools: Sequence[Tool] = (),
    *,
    must_call: bool = False,
    several: bool = True,
) -> str:
    """A reply is calls of `tools`, or unless it `must_call` a value of `schema`, or else text."""
    if not form:
        return f"start: {_json(schema or {}, strict=True)}"
    if must_call:
        start = ["start: calls"]
    elif schema is not None:
        start = ["start: calls | value", f"value: {_json(schema, strict=True)}"]
    else:
        start = _free_rules(vocabulary, form)
    return "\n".join([*start, *_call_rules(vocabulary, form, tools, several=several)])


def check_matcher(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        raise InvalidInput(f"the JSON schema cannot be enforced: {matcher.get_error():.500}")


def compile_grammar(grammar: str, vocabulary: Vocabulary) -> llguidance.LLMatcher:
    """It releases the GIL."""
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(vocabulary.guide, grammar, log_level=0, limits=limits)
    check_matcher(matcher)
    return matcher
