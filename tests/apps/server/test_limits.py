"""Each limit is answered with an error, and the server goes on."""

import gzip
import json
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.apps.server.harness import (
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
    flags += "--allowed-host", "gpu.test,Proxy.test:443"
    with serving(write_models(folder, {"fill": fill}), *flags) as server:
        yield server
        assert server.infer("m", ONE).data == [2]
        wait_until(lambda: server.metric("held_bytes") == 0)


def test_limits_the_body(small: Server) -> None:
    with small.connect() as connection:
        connection.sendall(head(10**15))
        assert answer_on(connection).refuses(413, "over 102400 bytes")
    large = bytes(2_000_000)
    assert small.call(INFER, large).refuses(413, "over 102400")
    assert small.call(INFER, iter([large])).refuses(413, "over 102400")
    bomb = small.call(INFER, gzip.compress(large), {"Content-Encoding": "gzip"})
    assert bomb.refuses(413, "when decompressed")


def test_limits_tensors_nesting_and_runs(small: Server) -> None:
    for shape in ([1, 257], [2**62, 4], [0, 2**40]):
        assert small.infer("m", tensor([], shape)).refuses(413, "over 1024 bytes")
    assert small.call(INFER, b"[" * 100_000).refuses(400, "nests over 32")
    assert small.infer("m", ONE, id="[" * 100).status == 200
    assert small.infer("fill", tensor([10**12], [1], "INT64")).refuses(400, "limit is 1048576")
    assert small.infer("fill", tensor([2], [1], "INT64")).data == [0, 0]


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"\x16\x03\x01 a TLS handshake\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nCookie: " + b"a" * 20_000 + b"\r\n\r\n", 431),
        (b"GET /" + b"a" * 100_000, 431),
        (head(1, "Content-Length: 2"), 400),
        (head(1, "Transfer-Encoding: chunked"), 400),
        (b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nxyz\r\n", 400),
    ],
    ids=["tls", "header", "target", "two lengths", "length and chunks", "chunk"],
)
def test_refuses_bad_http(small: Server, sent: bytes, status: int) -> None:
    with small.connect() as connection:
        connection.sendall(sent)
        assert answer_on(connection).refuses(status, "")
        assert connection.recv(1) == b""


def test_speaks_the_rest_of_http(small: Server) -> None:
    with small.connect() as connection:
        connection.sendall(head(len(BODY), "Expect: 100-continue"))
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(BODY)
        assert answer_on(connection).data == [2]
        # Pipelined
        last = b"HEAD /v2 HTTP/1.1\r\nConnection: close\r\n\r\n"
        connection.sendall(head(len(BODY)) + BODY + last)
        received = connection.makefile("rb").read()
    assert small.call(f"http://127.0.0.1:{small.port}{INFER}?a=/", BODY).data == [2]
    assert small.call(INFER, gzip.compress(BODY), {"Content-Encoding": "X-GZip"}).data == [2]
    assert received.count(b"200 OK") == 2
    assert received.endswith(b"\r\n\r\n")


def test_limits_slow_clients(folder: Path) -> None:
    with serving(folder, "--client-timeout", 1) as server:
        idle, in_header, in_body = (server.connect() for _ in range(3))
        with idle, in_header, in_body:
            in_header.sendall(b"GET / HT")
            in_body.sendall(head(100) + b"{")
            assert answer_on(in_header).refuses(408, "too long")
            assert answer_on(in_body).refuses(408, "too long")
            assert idle.recv(1) == b""


def test_limits_connections(folder: Path) -> None:
    with serving(folder, "--max-connections", 2) as server:
        with server.connect(), server.connect():
            assert server.call("/v2").refuses(503, "its 2 connections")
        wait_until(lambda: server.call("/v2").status == 200)


def test_limits_the_memory_of_all_requests(folder: Path) -> None:
    with serving(folder, "--max-memory", "1MiB") as server, server.connect() as first:
        first.sendall(head(900_000) + bytes(800_000))
        wait_until(lambda: server.metric("held_bytes") == 800_000)
        padded = BODY + b" " * 300_000
        assert server.call(INFER, padded).refuses(503, "other requests hold")
        first.close()
        wait_until(lambda: server.metric("held_bytes") == 0)
        assert server.call(INFER, padded).data == [2]
        assert server.call(INFER, b"[" + b"[]," * 100_000).refuses(413, "needs more than")


def test_limits_the_queue(folder: Path) -> None:
    flags = "--max-queue", 2, "--batch-delay-us", 2_000_000
    with serving(folder, *flags) as server, ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda _: server.infer("m", ONE), range(6)))
    refused = [answer for answer in answers if answer.status != 200]
    assert 1 <= len(refused) <= 4
    assert all(answer.refuses(503, "2 requests already wait") for answer in refused)


def test_limits_compilations(folder: Path) -> None:
    with serving(folder, "--max-compilations", 2) as server:
        statuses = [server.infer("m", tensor([1] * 2**k, [1, 2**k])).status for k in range(5, 11)]
        assert statuses[:2] == [200, 200]
        assert 503 in statuses
        assert server.metric("compilations_total") == statuses.count(200)
        assert server.infer("m", tensor([1] * 20, [1, 20])).data == [2] * 20  # It has this code


def test_needs_the_token_for_all_but_health_and_the_page(folder: Path) -> None:
    (folder / "token").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    with serving(folder, "--token-file", folder / "token") as server:
        for given in ("", "Bearer sesamo", "Bearer sesame2", "Basics sesame"):
            assert server.call(INFER, BODY, {"Authorization": given}).refuses(401, "Bearer")
        assert server.call(INFER, BODY, {"Authorization": "bearer sesame"}).data == [2]
        statuses = {"/": 200, "/v2/health/ready": 200, "/metrics": 401, "/v2/models/m": 401}
        assert {path: server.call(path).status for path in statuses} == statuses


def test_refuses_another_sites_page(small: Server) -> None:
    assert small.call(INFER, BODY, {"Sec-Fetch-Site": "cross-site"}).refuses(403, "another site")
    assert small.call(INFER, BODY, {"Sec-Fetch-Site": "same-origin"}).data == [2]
    # Over plain HTTP to another machine, a browser tells only the page's origin.
    for origin in (
        "http://elsewhere.test",
        "http://gpu.test:8001",
        "http://my.gpu.test:8000",
        "null",
    ):
        headers = {"Host": "gpu.test:8000", "Origin": origin}
        assert small.call(INFER, BODY, headers).refuses(403, "another site")
    assert small.call(INFER, BODY, headers | {"Origin": "http://gpu.test:8000"}).data == [2]


def test_refuses_a_foreign_host(folder: Path) -> None:
    with serving(folder) as server:
        own = "localhost", "LOCALHOST.:80", "app.localhost:1", "127.0.0.2:8000", "[::1]:8000", ""
        for host in own:
            assert server.call(INFER, BODY, {"Host": host}).data == [2], host
        for host in (
            "rebound.test:8000",
            "localhost.rebound.test",
            "127.0.0.1.rebound.test",
            "localhost:80@rebound.test",
            "notlocalhost",
            "192.0.2.1",
            "0.0.0.0",
            "*",
        ):
            same_origin = {"Host": host, "Origin": f"http://{host}"}
            assert server.call(INFER, BODY, same_origin).refuses(403, "--allowed-host")
            for path in "/", "/v2/models/m", "/metrics":
                assert server.call(path, headers={"Host": host}).refuses(403, host)
        with server.connect() as connection:
            connection.sendall(head(0, "Host: localhost", "Host: rebound.test"))
            assert answer_on(connection).refuses(400, "more than one Host")


def test_answers_to_the_hosts_that_are_allowed(small: Server, folder: Path) -> None:
    statuses = {"proxy.test": 200, "GPU.test:1": 200, "localhost": 200, "my.gpu.test": 403}
    assert {it: small.call("/v2", headers={"Host": it}).status for it in statuses} == statuses
    with serving(folder, "--allowed-host", "*") as server:
        assert server.call("/v2", headers={"Host": "any.test"}).status == 200


def test_sigterm_drains(folder: Path) -> None:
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
