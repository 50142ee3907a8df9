"""Grammars that hold a model to a JSON schema, or to calling a tool."""

import json
import re
from collections.abc import Mapping
from typing import Any

import llguidance

from smalti._errors import InvalidInput
from smalti.text._models.detokenizer import Vocabulary
from smalti.text._models.tokenizer import MARK
from smalti.text._models.tools import ToolFormat

Schema = Mapping[str, Any]

# With free white space, a model that is at a loss writes it without end.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _json(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _STYLE})}"


def json_grammar(schema: Schema) -> str:
    return f"start: {_json(schema)}"


def tool_grammar(
    form: ToolFormat, tools: Mapping[str, Schema], vocabulary: Vocabulary, *, several: bool
) -> str:
    """`tools` has the schema of each one's arguments."""
    tokenizer = vocabulary.tokenizer

    def literal(text: str) -> str:
        parts = re.split(f"{MARK}({tokenizer.control_pattern})", text)  # Text and tokens in turn
        return " ".join(
            f"<[{tokenizer.controls[part]}]>" if index % 2 else json.dumps(part, ensure_ascii=False)
            for index, part in enumerate(parts)
            if part
        )

    more = f"({literal(form.between)} call)*" if several and form.between is not None else ""
    calls = [f"{literal(name + form.middle)} arguments_{index}" for index, name in enumerate(tools)]
    rules = [
        f"start: {literal(form.opening)} call {more} {literal(form.closing)}",
        f"call: {' | '.join(calls)}",
        *(f"arguments_{index}: {_json(schema)}" for index, schema in enumerate(tools.values())),
    ]
    return "\n".join(rules)


def compile_grammar(grammar: str, vocabulary: Vocabulary) -> llguidance.LLMatcher:
    """It releases the GIL."""
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(vocabulary.guide, grammar, log_level=0, limits=limits)
    if matcher.is_error():
        raise InvalidInput(f"the JSON schema cannot be enforced: {matcher.get_error():.500}")
    return matcher
