"""Work that nobody waits for is dropped, and work past the limits is refused."""

import asyncio
import contextlib
import json
import socket
from collections.abc import Iterator
from pathlib import Path

import onnx
import openai
import pytest

import smalti
from smalti.text import ModelOptions
from smalti.text._models.choice import Wishes
from smalti.text._models.decoder import Decoder
from smalti.text._models.folder import open_folder
from tests.apps.server.harness import Server, serving_text, wait_until
from tests.apps.text.decoders import write_decoder

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client, of plain completions

LONG = 200_000  # Tokens, which would take many minutes
ENDLESS = {"model": "m", "prompt": "a", "max_tokens": LONG - 1, "ignore_eos": True}
SHORT = ENDLESS | {"max_tokens": 2}


@pytest.fixture(scope="module")
def flags(tmp_path_factory: pytest.TempPathFactory) -> tuple:
    folder: Path = write_decoder(tmp_path_factory.mktemp("decoder"))
    sizes = "--context-length", LONG, "--cache-tokens", 3 * LONG
    return f"m={folder}", *sizes, "--max-sequences", 2, "--max-queue", 1


@pytest.fixture(scope="module")
def server(flags: tuple) -> Iterator[Server]:
    with serving_text(*flags, "--client-timeout", 1) as started:
        yield started
        assert "Traceback" not in started.log()


def send(connection: socket.socket, request: dict) -> None:
    body = json.dumps(request)
    head = f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())


def wait_until_idle(server: Server) -> None:
    names = "used_pages", "running_sequences", "waiting_sequences", "requests", "held_bytes"
    wait_until(lambda: not any(map(server.metric, names)))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(server: Server, stream: bool) -> None:
    with server.connect() as connection:
        send(connection, ENDLESS | {"stream": stream, "n": 3})
        wait_until(lambda: server.metric("used_pages") > 2)
    wait_until_idle(server)
    assert server.call("/v1/completions", SHORT).status == 200


def test_a_stop_string_frees_them_too(server: Server) -> None:
    (choice,) = server.call("/v1/completions", ENDLESS | {"stop": "e"}).json["choices"]
    assert choice["finish_reason"] == "stop"
    wait_until_idle(server)


def test_so_does_a_client_that_stops_reading(server: Server) -> None:
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", server.port))
        send(connection, ENDLESS | {"stream": True, "logprobs": 20, "n": 2})
        wait_until(lambda: server.metric("used_pages"))
        wait_until_idle(server)


def test_overload_gets_429(server: Server) -> None:
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            send(stack.enter_context(server.connect()), ENDLESS)
        wait_until(lambda: server.metric("waiting_sequences") == 1)
        answer = server.call("/v1/completions", SHORT)
        assert (answer.refuses(429, "wait"), answer.headers["Retry-After"]) == (True, "1")
    wait_until_idle(server)
    assert server.call("/v1/completions", ENDLESS | {"n": 4}).refuses(429, "")
    wait_until_idle(server)


def test_a_late_request_gets_504_or_an_error_in_its_stream(flags: tuple) -> None:
    with serving_text(*flags, "--request-timeout", 0.5) as server:
        wait_until(lambda: server.call("/v1/completions", SHORT).status == 200)
        assert server.call("/v1/completions", ENDLESS).refuses(504, "within its 0.5 s")
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="-")
        chunks = client.completions.create(model="m", prompt="a", stream=True, extra_body=ENDLESS)
        with pytest.raises(openai.APIError, match=r"within its 0\.5 s"):
            list(chunks)
        wait_until_idle(server)


def test_a_generator_that_ends_fails_its_requests(tmp_path: Path) -> None:
    options = ModelOptions(device="cpu", context_length=LONG, max_sequences=2)
    model = Decoder(open_folder(str(write_decoder(tmp_path))), options)

    async def read() -> None:
        prompts = [model.text_prompt("a")]
        with model.generate(prompts, Wishes(ignore_eos=True), streams=True) as generation:
            async for _ in generation:
                model.generator.close()

    with pytest.raises(smalti.Error, match="has been closed"):
        asyncio.run(read())


def test_a_sequence_that_fails_gets_500_and_the_server_goes_on(tmp_path: Path) -> None:
    model = onnx.load(write_decoder(tmp_path) / "model.onnx")
    (lines,) = (it for it in model.graph.initializer if it.name == "lines")
    values = onnx.numpy_helper.to_array(lines).copy()
    values[20] = float("nan")  # The logits that follow this token
    lines.raw_data = values.tobytes()
    onnx.save(model, tmp_path / "model.onnx")
    with serving_text(f"m={tmp_path}") as server:
        for stream in False, True:
            request = SHORT | {"prompt": [20], "stream": stream}
            assert server.call("/v1/completions", request).refuses(500, "NaN")
        assert server.call("/v1/completions", SHORT | {"max_tokens": 1}).status == 200
