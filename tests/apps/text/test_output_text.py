"""From tokens to text, stop strings and tool calls."""

import json
import random
from pathlib import Path

import pytest

import smalti
from smalti.text._models.detokenizer import Detokenizer, StopScanner, Vocabulary
from smalti.text._models.grammar import Tool, compile_grammar, reply_grammar
from smalti.text._models.tokenizer import MARK
from smalti.text._models.tools import ToolCall, learn_tool_format
from tests.apps.text import vocabularies
from tests.apps.text.test_prompts import Family, Prompter, each_family
from tests.apps.text.vocabularies import TAGGED


def vocabulary_of(prompter: Prompter) -> Vocabulary:
    tokenizer = prompter.tokenizer
    return Vocabulary(tokenizer, tokenizer.size + 5, [tokenizer.controls["<|end|>"]])


@each_family
def test_pieces_add_up_to_the_text(tmp_path: Path, family: Family) -> None:
    prompter = Prompter(tmp_path, "", family)
    vocabulary = vocabulary_of(prompter)
    for text in "the café 🙂 日本<|end|>the\n", "  the":
        ids = prompter.reference.encode(text).ids
        detokenizer = Detokenizer(vocabulary, starts=True)
        pieces = [detokenizer.add(id) for id in [*ids, prompter.tokenizer.size + 4]]
        assert "".join(pieces) == prompter.reference.decode(ids)
        assert "\ufffd" not in "".join(pieces)


def test_a_continuation_keeps_its_first_space(tmp_path: Path) -> None:
    prompter = Prompter(tmp_path, "", vocabularies.sentence_piece)
    the = prompter.reference.token_to_id("▁the")
    assert Detokenizer(vocabulary_of(prompter), starts=False).add(the) == " the"


def test_any_tokens_give_the_references_text(tmp_path: Path) -> None:
    prompter = Prompter(tmp_path, "")
    vocabulary, draw = vocabulary_of(prompter), random.Random(0)
    for _ in range(300):
        ids = draw.choices(range(prompter.tokenizer.size), k=12)
        detokenizer = Detokenizer(vocabulary, starts=True)
        text = "".join(map(detokenizer.add, ids)) + detokenizer.flush()
        assert text == prompter.reference.decode(ids)


def test_stops_however_the_text_is_cut() -> None:
    draw = random.Random(0)

    def word(most: int) -> str:
        return "".join(draw.choices("ab.", k=draw.randint(1, most)))

    for _ in range(3000):
        stops = [word(4) for _ in range(draw.randint(0, 2))]
        scanner, text, passed = StopScanner(stops), "", ""
        for _ in range(6):
            text += (piece := word(3))
            passed += scanner.add(piece)
            if places := [text.find(stop) for stop in stops if stop in text]:
                assert (scanner.found, passed) == (True, text[: min(places)])
                break
            held = text[len(passed) :]
            assert not scanner.found
            assert not held or any(stop.startswith(held) for stop in stops)
        assert passed + scanner.flush() == text


def styled(calls: str) -> str:
    return (
        "{{ tools | tojson }}{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}"
        f"{{% if m.tool_calls %}}{calls}{{% else %}}<|end|>{{% endif %}}{{% endfor %}}"
    )


ONE = "{% if m.tool_calls[1] %}{{ raise_exception('one') }}{% endif %}"
EACH = "{% for c in m.tool_calls %}{% set f = c.function %}"
STYLES = {
    "tagged": TAGGED,
    "bare": styled(
        ONE + EACH + '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
        "{% endfor %}<|end|>"
    ),
    "listed": styled(
        "[CALLS][" + EACH + '{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}'
        "{{ '' if loop.last else ', ' }}{% endfor %}]<|end|>"
    ),
    "tokens": styled(EACH + "[CALLS]{{ f.name }}<s>{{ f.arguments | tojson }}{% endfor %}<|end|>"),
}
CALLS = [("get", {"city": 'get "Rome"}'}), ("for-get", {})]
SCHEMAS = {
    "get": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    "for-get": {"type": "object"},
}


@pytest.mark.parametrize("style", STYLES)
def test_reads_and_enforces_the_calls_that_a_template_writes(tmp_path: Path, style: str) -> None:
    prompter = Prompter(tmp_path, STYLES[style])
    tokenizer, vocabulary = prompter.tokenizer, vocabulary_of(prompter)
    form = learn_tool_format(prompter.template, tokenizer, vocabulary.guide.eos_tokens)
    assert (form.between is None) == (style == "bare")
    calls = CALLS[: 1 if style == "bare" else 2]
    listed = [{"id": "call00000", "function": {"name": n, "arguments": it}} for n, it in calls]
    reply = {"role": "assistant", "content": "", "tool_calls": listed}
    written = prompter.template.render([reply], add_generation_prompt=False)
    written = written.partition("<|assistant|>")[2].partition(f"{MARK}<|end|>")[0]
    ids = tokenizer.encode(written, framed=False, most=1000).ids

    text = "".join(map(Detokenizer(vocabulary, starts=True, shown=form.tokens).add, ids))
    assert text.startswith(form.trigger)
    assert form.parse(text, SCHEMAS) == [ToolCall(name, json.dumps(it)) for name, it in calls]
    assert form.parse(text[: text.index("Rome")], SCHEMAS) == []
    assert form.parse(text, ["other"]) == []

    def accepts(text: str, tools: list[Tool], schema: dict | None = None, **how: bool) -> bool:
        matcher = compile_grammar(reply_grammar(vocabulary, schema, form, tools, **how), vocabulary)
        ids = tokenizer.encode(text, framed=False, most=1000).ids
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    tools = [Tool(name, "", schema, strict=True) for name, schema in SCHEMAS.items()]
    assert accepts(written, tools, must_call=True)
    assert accepts(written, tools, must_call=True, several=False) == (len(calls) == 1)
    assert not accepts(written, tools[1:], must_call=True)
    assert not accepts("Yes", tools, must_call=True)
    # Left to choose, it may say anything but an invalid call.
    for free in "Yes", written, f"So <b>,\n{written}":
        assert accepts(free, tools)
    assert not accepts(f"So {written}", tools[1:])
    assert not accepts(f"So {written}".replace(MARK, ""), tools[1:])
    number = {"type": "integer"}
    assert [accepts(it, tools, number) for it in ("12", written, "Yes")] == [True, True, False]


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ m.content }}{% endfor %}",
        styled(EACH + "<f={{ f.name }}>{{ f.arguments.values() | join }}</f>{% endfor %}"),
        styled(EACH + "{{ f.name }}[CALLS]{{ f | tojson }}{% endfor %}"),
        "{{ 'to a tool: ' if messages[-1].tool_calls }}" + TAGGED,
    ],
    ids=["no tools", "not JSON", "named twice", "not in the answer's place"],
)
def test_knows_when_it_cannot_read_calls(tmp_path: Path, source: str) -> None:
    prompter = Prompter(tmp_path, source)
    assert learn_tool_format(prompter.template, prompter.tokenizer, []) is None


def test_refuses_a_schema_that_it_cannot_enforce(tmp_path: Path) -> None:
    vocabulary = vocabulary_of(Prompter(tmp_path, ""))
    with pytest.raises(smalti.InvalidInput, match="uniqueItems"):
        grammar = reply_grammar(vocabulary, {"type": "array", "uniqueItems": True})
        compile_grammar(grammar, vocabulary)
