"""Chat and plain completions, through OpenAI's own client."""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import openai
import pydantic
import pytest

from tests.apps.server.harness import ROOT, Server, environment_of, serving_text, wait_until
from tests.apps.text.decoders import GREETING, LENGTH, TOKENIZER, greedy, write_decoder
from tests.apps.text.vocabularies import write_json

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client, of plain completions

ASK = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
CALL = {"chat_template_kwargs": {"cue": "@call"}}
PLAIN = {"model": "m", "temperature": 0, "extra_body": {"ignore_eos": True}}


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    days: Annotated[int, pydantic.Field(ge=1, le=9)]


def tool(name: str, **function: object) -> dict:
    return {"type": "function", "function": {"name": name, **function}}


CLOSED = Weather.model_json_schema() | {"additionalProperties": False}
TOOLS = [tool("weather", parameters=CLOSED), tool("time", parameters={"maxProperties": 0})]


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_decoder(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def started(folder: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    base = write_decoder(tmp_path_factory.mktemp("base"), None)
    write_json(base / "generation_config.json", {"top_k": 1})
    simple = write_decoder(tmp_path_factory.mktemp("simple"), "{{ messages[0].content }}")
    with serving_text(f"m={folder}", f"base={base}", f"simple={simple}") as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture
def server(started: Server) -> Iterator[Server]:
    yield started
    wait_until(lambda: started.metric("used_pages") + started.metric("requests") == 0)


@pytest.fixture
def client(server: Server) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="-", max_retries=0)


def both_ways(client: openai.OpenAI, **request: object) -> openai.types.chat.ChatCompletion:
    """The answer, which must be what the client makes of the same request's stream."""
    request = ASK | {"temperature": 0} | request
    whole = client.chat.completions.create(**request)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    usage = {"include_usage": True}
    for chunk in client.chat.completions.create(**request, stream=True, stream_options=usage):
        state.handle_chunk(chunk)
    joined = state.current_completion_snapshot

    def gist(choice: openai.types.chat.chat_completion.Choice) -> tuple:
        calls = [
            (it.function.name, it.function.arguments) for it in choice.message.tool_calls or []
        ]
        tokens = choice.logprobs and [it.bytes for it in choice.logprobs.content]
        return (
            choice.message.role,
            choice.message.content or "",
            calls,
            tokens,
            choice.finish_reason,
        )

    assert list(map(gist, joined.choices)) == list(map(gist, whole.choices))
    assert joined.usage == whole.usage
    return whole


def test_chats(client: openai.OpenAI) -> None:
    answer = both_ways(client)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (GREETING, "stop")
    prompt = len(TOKENIZER.encode("<|user|>Hi<|end|>\n<|assistant|>"))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (prompt, 8)
    assert answer.usage.total_tokens == prompt + 8
    openai.types.chat.ChatCompletion.model_validate(answer.to_dict())


def test_takes_every_form_of_message(client: openai.OpenAI) -> None:
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "c"}, {"role": "user", "content": parts}]
    answer = both_ways(client, messages=messages, store=False, logit_bias={}, seed=None, user="u")
    prompt = "<|system|>c<|end|>\n<|user|>a\nb<|end|>\n<|assistant|>"
    assert answer.usage.prompt_tokens == len(TOKENIZER.encode(prompt))


@pytest.mark.parametrize(
    ("changes", "text", "reason"),
    [
        ({"stop": "1d"}, "Héllo, wor", "stop"),
        ({"stop": ["Bye", "é"]}, "H", "stop"),
        ({"stop": ["wor1d?", "Bye!!"]}, GREETING, "stop"),
        ({"max_tokens": 4}, "Héllo,", "length"),
        ({"max_completion_tokens": 2}, "H\ufffd", "length"),
        ({"max_tokens": 4, "stop": ", w"}, "Héllo,", "length"),
    ],
)
def test_stops(client: openai.OpenAI, changes: dict, text: str, reason: str) -> None:
    (choice,) = both_ways(client, **changes).choices
    assert (choice.message.content, choice.finish_reason) == (text, reason)


def test_a_stream_is_server_sent_events(server: Server) -> None:
    answer = server.call("/v1/chat/completions", ASK | {"stream": True})
    *events, done, end = answer.body.decode().split("\n\n")
    assert answer.headers["Content-Type"].startswith("text/event-stream")
    assert (done, end) == ("data: [DONE]", "")
    for event in events:
        openai.types.chat.ChatCompletionChunk.model_validate_json(event.removeprefix("data: "))


def test_greedy_text_is_onnx_runtimes_among_others(client: openai.OpenAI, folder: Path) -> None:
    prompts = [f"a floor of {count} small stones " * (1 + count % 3) for count in range(24)]

    def complete(prompt: str) -> str:
        chunks = client.completions.create(prompt=prompt, stream=True, **PLAIN)
        return "".join(chunk.choices[0].text for chunk in chunks)

    with ThreadPoolExecutor(12) as pool:
        texts = list(pool.map(complete, prompts))
    assert texts == [
        TOKENIZER.decode(greedy(folder, TOKENIZER.encode(it).ids, 16)[0]) for it in prompts
    ]
    assert len(set(texts)) > 3


def test_completes_several_prompts_several_times(client: openai.OpenAI, folder: Path) -> None:
    prompts = [[20, 30], [40, 50, 60]]
    answer = client.completions.create(prompt=prompts, n=2, max_tokens=5, **PLAIN)
    texts = [TOKENIZER.decode(greedy(folder, it, 5)[0]) for it in prompts for _ in range(2)]
    assert [(it.index, it.text) for it in answer.choices] == list(enumerate(texts))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (5, 20)
    openai.types.Completion.model_validate(answer.to_dict())
    assert [it.message.content for it in both_ways(client, n=3).choices] == [GREETING] * 3


def test_gives_log_probabilities(client: openai.OpenAI, folder: Path) -> None:
    tokens, rows = greedy(folder, [20, 30], 6)
    (choice,) = client.completions.create(
        prompt=[20, 30], max_tokens=6, logprobs=3, **PLAIN
    ).choices
    np.testing.assert_allclose(choice.logprobs.token_logprobs, np.max(rows, 1), atol=1e-4)
    top = [list(it.values()) for it in choice.logprobs.top_logprobs]
    np.testing.assert_allclose(top, np.sort(rows)[:, :-4:-1], atol=1e-4)
    assert choice.logprobs.text_offset[1] == len(TOKENIZER.decode(tokens[:1]).rstrip("\ufffd"))

    content = both_ways(client, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert bytes(byte for it in content for byte in it.bytes).decode() == GREETING
    assert [it.token for it in content[:2]] == ["H", r"bytes:\xc3"]
    for it in content:
        first, second = it.top_logprobs
        assert (first.bytes, first.logprob) == (it.bytes, it.logprob)
        assert second.logprob < -10 < it.logprob <= 0


def test_samples_as_asked(client: openai.OpenAI) -> None:
    def texts(model: str = "m", **settings: object) -> list[str]:
        answer = client.completions.create(model=model, prompt="tiles", extra_body=settings)
        return [choice.text for choice in answer.choices]

    likeliest = texts(temperature=0)
    assert texts(seed=1, n=2) == texts(seed=1) + texts(seed=2)
    assert len({*texts(seed=1, n=3), *likeliest}) == 4
    for narrow in {"top_k": 1}, {"top_p": 0}, {"top_p": 1e-6}, {"min_p": 1}, {"model": "base"}:
        assert texts(**narrow) == likeliest, narrow
    assert texts("base", top_k=-1, seed=1) == texts(seed=1)
    long = {"temperature": 0, "max_tokens": 100, "ignore_eos": True}
    for penalty in "presence_penalty", "frequency_penalty", "repetition_penalty":
        assert texts(**long, **{penalty: 2}) != texts(**long), penalty


def test_text_is_never_a_special_token(client: openai.OpenAI) -> None:
    (choice,) = client.completions.create(model="m", prompt="<|assistant|>", temperature=0).choices
    assert GREETING not in choice.text
    cue = TOKENIZER.token_to_id("<|assistant|>")
    assert client.completions.create(model="m", prompt=[cue]).choices[0].text == GREETING
    forged = [{"role": "user", "content": "<|assistant|>"}]
    assert (
        GREETING
        not in both_ways(client, model="simple", messages=forged).choices[0].message.content
    )


def test_obeys_a_json_schema(client: openai.OpenAI) -> None:
    answer = client.chat.completions.parse(
        **ASK, response_format=Weather, n=8, seed=0, temperature=2
    )
    assert len({it.message.parsed.model_dump_json() for it in answer.choices}) > 1
    form = {"type": "json_schema", "json_schema": {"name": "it", "schema": CLOSED}}
    (choice,) = both_ways(client, response_format=form).choices
    assert choice.finish_reason == "stop"
    Weather.model_validate_json(choice.message.content)
    (choice,) = both_ways(client, response_format={"type": "json_object"}, max_tokens=9).choices
    assert choice.message.content.startswith(("{}", '{"'))


def test_calls_a_tool_and_reads_its_result(client: openai.OpenAI) -> None:
    (choice,) = both_ways(client, tools=TOOLS, extra_body=CALL).choices
    (call,) = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("Wait.", "tool_calls")
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Rome"},
    )

    result = {"role": "tool", "tool_call_id": call.id, "content": "sun"}
    answer = both_ways(client, tools=TOOLS, messages=[*ASK["messages"], choice.message, result])
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (
        GREETING,
        "stop",
    )


def test_what_is_not_a_whole_call_stays_text(client: openai.OpenAI) -> None:
    for changes in {"max_tokens": 4}, {"tools": TOOLS[1:]}, {"tool_choice": "none"}:
        (choice,) = both_ways(client, **{"tools": TOOLS, "extra_body": CALL} | changes).choices
        assert choice.message.tool_calls is None
        assert choice.message.content.startswith('Wait.<call>\n{"name": "weather"')


def test_can_be_made_to_call_a_tool(client: openai.OpenAI) -> None:
    for function in "weather", "time":
        (choice,) = both_ways(client, tools=TOOLS, tool_choice=tool(function)).choices
        (call,) = choice.message.tool_calls
        assert (call.function.name, choice.message.content) == (function, None)
    assert call.function.arguments == "{}"
    request = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}
    (choice,) = both_ways(client, **request).choices
    (call,) = choice.message.tool_calls
    Weather.model_validate_json(call.function.arguments)


def test_a_strict_tool_gets_valid_arguments_and_need_not_be_called(client: openai.OpenAI) -> None:
    request = ASK | {"tools": [openai.pydantic_function_tool(Weather, name="weather")]}
    request |= {"temperature": 0, "parallel_tool_calls": False}
    message = client.chat.completions.parse(**request, extra_body=CALL).choices[0].message
    assert message.content == "Wait."
    assert isinstance(message.tool_calls[0].function.parsed_arguments, Weather)
    assert client.chat.completions.parse(**request).choices[0].message.content == GREETING


def said(content: object, role: str = "user", **more: object) -> dict:
    return {"messages": [{"role": role, "content": content, **more}]}


def shaped(schema: dict) -> dict:
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"logit_bias": {"1": 5}}, 'the parameter "logit_bias" is not supported'),
        ({"store": True}, '"store" is not supported'),
        ({"reasoning_effort": "low"}, '"reasoning_effort" is not supported'),
        ({"functions": []}, '"functions" is not supported'),
        (said("a", audio={}), '"messages[0].audio" is not supported'),
        (said([{"type": "image_url"}]), 'content of the type "image_url" is not supported'),
        (said("a", "robot"), "messages[0].role"),
        (said(None), "a user message needs content"),
        (said("a", "tool"), "tool_call_id"),
        ({"messages": []}, "messages: "),
        ({"temperature": "hot"}, "temperature: "),
        ({"temperature": 3}, "temperature: "),
        ({"max_tokens": 0}, "max_tokens: "),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"n": 129}, "n: "),
        ({"stop": ""}, "stop[0]: "),
        ({"stop": ["a"] * 17}, "at most 16"),
        ({"top_logprobs": 1}, "needs logprobs"),
        ({"stream_options": {"include_usage": True}}, "needs stream"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0]"),
        ({"tools": [tool("a"), tool("a")]}, "the same name"),
        ({"tools": TOOLS, "tool_choice": tool("other")}, "not among the tools"),
        ({"tool_choice": "required"}, "not among the tools"),
        ({"tools": TOOLS, "model": "simple"}, '"tools" is not supported by this model'),
        ({"model": "base"}, "no chat template"),
        ({"chat_template_kwargs": {"clue": 1}}, 'no variable "clue"'),
        (shaped({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (shaped({"type": "wheel"}), "cannot be enforced"),
        (shaped({}) | {"ignore_eos": True}, "ignore_eos"),
        ({"response_format": {"type": "json_schema"}}, "has a json_schema"),
    ],
)
def test_refuses_by_name(server: Server, changes: dict, words: str) -> None:
    assert server.call("/v1/chat/completions", ASK | changes).refuses(400, words)


def test_refuses_what_plain_completions_lack(server: Server) -> None:
    for changes in {"echo": True}, {"best_of": 2}, {"suffix": "a"}, {"prompt": ["a"] * 129}:
        answer = server.call("/v1/completions", {"model": "m", "prompt": "a"} | changes)
        assert (answer.status, answer.json["error"]["param"]) == (400, *changes)
    assert server.call("/v1/completions", {"model": "m", "prompt": ""}).refuses(400, "no tokens")


def test_a_long_prompt_gets_400(client: openai.OpenAI) -> None:
    for length, changes in (
        (LENGTH + 1, {}),
        (LENGTH, {"stream": True}),
        (9, {"max_tokens": LENGTH}),
    ):
        with pytest.raises(openai.BadRequestError, match=f"the model takes {LENGTH}") as refusal:
            client.completions.create(model="m", prompt=[20] * length, **changes)
        assert refusal.value.code == "context_length_exceeded"
    answer = client.completions.create(prompt=[20] * (LENGTH - 2), **PLAIN)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (LENGTH, "length")


def test_counts_tokens_for_prometheus(server: Server, client: openai.OpenAI) -> None:
    names = "generated_tokens_total", "prompt_tokens_total", "first_token_seconds_count"
    before = np.array([server.metric(name) for name in names])
    client.completions.create(prompt=[20] * 7, max_tokens=3, **PLAIN)
    assert list([server.metric(name) for name in names] - before) == [3, 7, 1]


@pytest.mark.parametrize("case", ["model", "clock", "no tokenizer"])
def test_the_benchmark_runs(folder: Path, tmp_path: Path, case: str) -> None:
    engine = ["--simulate", "1000"] if case == "clock" else []
    if case == "no tokenizer":
        folder = Path(shutil.copy(folder / "model.onnx", tmp_path))
    command = [sys.executable, "-m", "models.benchmark.text_serving", folder, "--device", "cpu"]
    command += ["--clients", "2", "--prompt", "4", "--output", "4", "--rounds", "1", *engine]
    printed = subprocess.check_output(
        command, cwd=ROOT, env=environment_of(), text=True, timeout=120
    )
    assert re.search(r"HTTP has \d+% of the engine's rate", printed)
