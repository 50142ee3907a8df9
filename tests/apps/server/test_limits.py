"""The limits that only smalti-serve has. Each is answered with an error, and the server goes on."""

import gzip
import json
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.apps.server.harness import (
    LOOK_UP,
    TWICE,
    Server,
    answer_on,
    serving,
    tensor,
    wait_until,
    write_models,
)

INFER = "/v2/models/m/infer"
ONE = tensor([1], [1, 1])
BODY = json.dumps({"inputs": [ONE]}).encode()


def head(length: int, *lines: str) -> bytes:
    return "\r\n".join(
        [f"POST {INFER} HTTP/1.1", f"Content-Length: {length}", *lines, "\r\n"]
    ).encode()


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    return write_models(tmp_path, {"m": TWICE})


@pytest.fixture
def small(folder: Path) -> Iterator[Server]:
    fill = "(int64[1] x) => (float[k] y) { y = ConstantOfShape(x) }"
    flags = "--max-body", "100KiB", "--max-tensor", "1KiB", "--max-run-memory", "1MiB"
    with serving(write_models(folder, {"fill": fill}), *flags) as server:
        yield server
        assert server.infer("m", ONE).data == [2]
        wait_until(lambda: server.metric("held_bytes") == 0)


def test_limits_a_compressed_body(small: Server) -> None:
    assert small.call(INFER, gzip.compress(BODY), {"Content-Encoding": "X-GZip"}).data == [2]
    bomb = small.call(INFER, gzip.compress(bytes(2_000_000)), {"Content-Encoding": "gzip"})
    assert bomb.refuses(413, "when decompressed")


def test_limits_the_memory_of_parsed_json(folder: Path) -> None:
    with serving(folder, "--max-memory", "1MiB") as server:
        assert server.call(INFER, b"[" + b"[]," * 100_000).refuses(413, "needs more than")


def test_limits_tensors_nesting_and_runs(small: Server) -> None:
    for shape in ([1, 257], [2**62, 4], [0, 2**40]):
        assert small.infer("m", tensor([], shape)).refuses(413, "over 1024 bytes")
    assert small.call(INFER, b"[" * 33).refuses(400, "nests over 32")
    assert small.infer("m", ONE, id="[" * 100).status == 200
    assert small.infer("fill", tensor([10**12], [1], "INT64")).refuses(400, "limit is 1048576")
    assert small.infer("fill", tensor([2], [1], "INT64")).data == [0, 0]


def test_limits_the_queue(folder: Path) -> None:
    flags = "--max-queue", 2, "--batch-delay-us", 2_000_000
    with serving(folder, *flags) as server, ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda _: server.infer("m", ONE), range(6)))
    refused = [answer for answer in answers if answer.status != 200]
    assert 1 <= len(refused) <= 4
    assert all(answer.refuses(503, "2 requests already wait") for answer in refused)


def test_limits_compilations(folder: Path) -> None:
    flags = "--max-compilations", 2, "--deterministic"
    with serving(folder, *flags, cache=folder / ".cache") as server:
        statuses = [server.infer("m", tensor([1] * 2**k, [1, 2**k])).status for k in range(5, 11)]
        assert statuses[:2] == [200, 200]
        assert 503 in statuses
        assert server.metric("compilations_total") == statuses.count(200)
        assert server.infer("m", tensor([1] * 20, [1, 20])).data == [2] * 20  # It has this code


def test_larger_code_stands_in_beyond_the_limit_on_compilations(folder: Path) -> None:
    write_models(folder, {"look_up": LOOK_UP})
    with serving(folder, "--max-compilations", 0, cache=folder / ".cache") as server:
        for size in 1, 30, 1000:
            assert server.infer("m", tensor([1] * size, [1, size])).data == [2] * size
        assert server.infer("look_up", tensor([9], [1], "INT64")).status == 400
        assert server.metric("compilations_total") == 0


def test_sigterm_drains_the_queue(folder: Path) -> None:
    with serving(folder, "--batch-delay-us", 500_000) as server:
        idle, queued, sending = (server.connect() for _ in range(3))
        with idle, queued, sending:
            sending.sendall(head(len(BODY)) + BODY[:9])
            queued.sendall(head(len(BODY)) + BODY)
            server.call("/v2")  # Those three have been accepted
            server.process.send_signal(signal.SIGTERM)
            assert idle.recv(1) == b""
            with pytest.raises(ConnectionRefusedError):
                server.connect()
            sending.sendall(BODY[9:])
            answers = answer_on(queued), answer_on(sending)
        assert [answer.data for answer in answers] == [[2], [2]]
        assert answers[1].headers["Connection"] == "close"
        assert server.process.wait(60) == 0
