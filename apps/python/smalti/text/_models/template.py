"""A model's chat template, rendered as Hugging Face's transformers renders it.

Messages are only ever the template's data. Its own literals are the only text that is marked as
holding control tokens: see tokenizer.py.
"""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.parser
import jinja2.sandbox
from jinja2 import nodes

from smalti._errors import InvalidInput
from smalti.text._models.folder import Folder, read_text
from smalti.text._models.tokenizer import MARK, Tokenizer

Message = Mapping[str, Any]

_ROLES = "system|user|assistant|tool"
# A template may build a token from a role, as in '<|' + role + '|>'. This marks the first part.
_BEFORE_ROLE = f"\ufdd2{MARK[1:]}"
# The methods whose first argument is looked for in a text, and is not written.
_SEARCHES = {"count", "endswith", "find", "partition", "replace", "rfind", "rpartition", "rsplit"}
_SEARCHES |= {"split", "startswith"}


def read_templates(folder: Folder, given: Path | None) -> dict[str, str]:
    """By name: "default", and perhaps "tool_use". A model may have none."""
    if given:
        return {"default": read_text(given)}
    files = {
        "default": "chat_template.jinja",
        "tool_use": "additional_chat_templates/tool_use.jinja",
    }
    found = {name: read_text(path) for name, file in files.items() if (path := folder.find(file))}
    if found:
        return found
    config = folder.settings("tokenizer_config.json") | folder.settings("chat_template.json")
    source = config.get("chat_template") or []
    if isinstance(source, str):
        return {"default": source}
    return {it["name"]: it["template"] for it in source if it["name"] in files}


class _Generation(jinja2.ext.Extension):
    """{% generation %} shows a trainer which text is the assistant's, and changes none."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:  # noqa: ANN401
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


_ENVIRONMENT = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["raise_exception"] = _refuse
_ENVIRONMENT.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)


def _sought_literals(tree: nodes.Template) -> set[int]:
    """The ids of the literals that are compared with a message's text, which has no marks."""
    sought: list[nodes.Node] = []
    for comparison in tree.find_all(nodes.Compare):
        sought += [comparison.expr, *(operand.expr for operand in comparison.ops)]
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCHES:
            sought += call.args[:1]
    for use in tree.find_all(nodes.Filter):
        if use.name == "replace":
            sought += use.args[:1]
    return set(map(id, sought))


class ChatTemplate:
    def __init__(self, name: str, source: str, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._named = {key: tokenizer.mark(text) for key, text in tokenizer.named.items()}
        roles = [found for it in tokenizer.controls if (found := re.search(_ROLES, it))]
        self._role_tokens = tuple(found.string for found in roles)
        self._role_prefixes = {found.string[: found.start()] for found in roles} - {""}
        try:
            tree = _ENVIRONMENT.parse(source)
            self._variables = jinja2.meta.find_undeclared_variables(tree)
            sought = _sought_literals(tree)
            for node in tree.find_all((nodes.Const, nodes.TemplateData)):
                field = node.fields[0]
                if isinstance(text := getattr(node, field), str) and id(node) not in sought:
                    setattr(node, field, self._mark(text))
            self._template = _ENVIRONMENT.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            message = f"the chat template of {name}, line {error.lineno}: {error.message}"
            raise InvalidInput(message) from None

    def _mark(self, literal: str) -> str:
        prefix = max(filter(literal.endswith, self._role_prefixes), key=len, default="")
        marked = self._tokenizer.mark(literal.removesuffix(prefix))
        return marked + _BEFORE_ROLE + prefix if prefix else marked

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, object] | None = None,
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        """The prompt, with its control tokens marked."""
        own: dict[str, object] = {"messages": messages, "tools": tools, "documents": None}
        own |= {"add_generation_prompt": add_generation_prompt, **self._named}
        for name in variables or {}:
            if name in own or name not in self._variables:
                raise InvalidInput(f'the chat template has no variable "{name}" to set')
        try:
            text = self._template.render({**(variables or {}), **own})
        except Exception as error:  # A template is a program, which may fail in any way
            reason = str(error).replace(MARK, "").replace(_BEFORE_ROLE, "")
            raise InvalidInput(f"the chat template refuses these messages: {reason}") from None
        first, *rest = text.split(_BEFORE_ROLE)
        return first + "".join(MARK + it if it.startswith(self._role_tokens) else it for it in rest)
