"""The safe defaults of both servers, seen from outside. Every test runs against each."""

import contextlib
import json
import signal
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.apps.server.harness import (
    TWICE,
    Answer,
    Server,
    answer_on,
    serving,
    serving_text,
    tensor,
    wait_until,
    write_models,
)
from tests.apps.text.encoders import write_embedder


@dataclass
class Subject:
    start: Callable[..., contextlib.AbstractContextManager[Server]]
    path: str
    """Runs the model on `body`."""
    body: bytes
    result: str
    """The key of the result."""
    open_paths: tuple[str, ...]
    """They need no token."""
    about: str
    """Describes the model."""

    def head(self, length: int | None = None, *lines: str) -> bytes:
        length = len(self.body) if length is None else length
        start = [f"POST {self.path} HTTP/1.1", f"Content-Length: {length}"]
        return "\r\n".join([*start, *lines, "\r\n"]).encode()

    def ask(self, server: Server, headers: dict[str, str] | None = None) -> Answer:
        return server.call(self.path, self.body, headers)

    def is_result(self, answer: Answer) -> bool:
        assert answer.status == 200, answer.body
        return len(answer.json[self.result]) == 1


@pytest.fixture(scope="module", params=["smalti-serve", "smalti-text"])
def subject(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Subject:
    folder = tmp_path_factory.mktemp("models")
    if request.param == "smalti-serve":
        write_models(folder, {"m": TWICE})
        return Subject(
            lambda *flags: serving(folder, *flags),
            "/v2/models/m/infer",
            json.dumps({"inputs": [tensor([1], [1, 1])]}).encode(),
            "outputs",
            ("/", "/v2/health/ready"),
            "/v2/models/m",
        )
    write_embedder(folder)
    return Subject(
        lambda *flags: serving_text(f"m={folder}", *flags),
        "/v1/embeddings",
        json.dumps({"model": "m", "input": "glass tiles"}).encode(),
        "data",
        ("/health",),
        "/v1/models/m",
    )


@pytest.fixture(scope="module")
def plain(subject: Subject) -> Iterator[Server]:
    with subject.start() as server:
        yield server


@pytest.fixture(scope="module")
def started_small(subject: Subject) -> Iterator[Server]:
    flags = "--max-body", "100KiB", "--allowed-host", "gpu.test,Proxy.test:443"
    with subject.start(*flags) as server:
        yield server


@pytest.fixture
def small(subject: Subject, started_small: Server) -> Iterator[Server]:
    """Whatever a test does to it, it goes on."""
    yield started_small
    assert subject.is_result(subject.ask(started_small))
    wait_until(lambda: started_small.metric("held_bytes") == 0)


def test_listens_on_loopback_alone(plain: Server) -> None:
    sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    listening = [it[1] for it in sockets if it[1].endswith(f":{plain.port:04X}") and it[3] == "0A"]
    assert listening == [f"0100007F:{plain.port:04X}"]


def test_limits_the_body(subject: Subject, small: Server) -> None:
    with small.connect() as connection:
        connection.sendall(subject.head(10**15))
        assert answer_on(connection).refuses(413, "over 102400 bytes")
    large = bytes(2_000_000)
    assert small.call(subject.path, large).refuses(413, "over 102400")
    assert small.call(subject.path, iter([large])).refuses(413, "over 102400")


def test_limits_nesting(subject: Subject, small: Server) -> None:
    assert small.call(subject.path, b"[" * 100_000).refuses(400, "nests over")


def test_refuses_other_paths_and_methods(subject: Subject, small: Server) -> None:
    assert small.call("/elsewhere").refuses(404, "no such path")
    answer = small.call(subject.path)
    assert (answer.refuses(405, ""), answer.headers["Allow"]) == (True, "POST")
    assert answer.headers["X-Content-Type-Options"] == "nosniff"


POST = b"POST PATH HTTP/1.1\r\n"


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"\x16\x03\x01 a TLS handshake\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nCookie: " + b"a" * 20_000 + b"\r\n\r\n", 431),
        (b"GET /" + b"a" * 100_000, 431),
        (POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n", 400),
        (POST + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        (POST + b"Transfer-Encoding: chunked\r\n\r\nxyz\r\n", 400),
    ],
    ids=["tls", "header", "target", "two lengths", "length and chunks", "chunk"],
)
def test_refuses_bad_http(subject: Subject, small: Server, sent: bytes, status: int) -> None:
    with small.connect() as connection:
        connection.sendall(sent.replace(b"PATH", subject.path.encode()))
        assert answer_on(connection).refuses(status, "")
        assert connection.recv(1) == b""


def test_speaks_the_rest_of_http(subject: Subject, small: Server) -> None:
    with small.connect() as connection:
        connection.sendall(subject.head(None, "Expect: 100-continue"))
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(subject.body)
        assert subject.is_result(answer_on(connection))
        # Pipelined
        last = f"HEAD {subject.about} HTTP/1.1\r\nConnection: close\r\n\r\n".encode()
        connection.sendall(subject.head() + subject.body + last)
        received = connection.makefile("rb").read()
    assert received.count(b"200 OK") == 2
    assert received.endswith(b"\r\n\r\n")
    whole = f"http://127.0.0.1:{small.port}{subject.path}?a=/"
    assert subject.is_result(small.call(whole, subject.body))


def test_limits_slow_clients(subject: Subject) -> None:
    with subject.start("--client-timeout", 1) as server:
        idle, in_header, in_body = (server.connect() for _ in range(3))
        with idle, in_header, in_body:
            in_header.sendall(b"GET / HT")
            in_body.sendall(subject.head(100) + b"{")
            assert answer_on(in_header).refuses(408, "too long")
            assert answer_on(in_body).refuses(408, "too long")
            assert idle.recv(1) == b""


def test_limits_connections(subject: Subject) -> None:
    with subject.start("--max-connections", 2) as server:
        with server.connect(), server.connect():
            answer = server.call(subject.about)
            assert answer.refuses(503, "its 2 connections")
            assert answer.headers["Retry-After"] == "1"
        wait_until(lambda: server.call(subject.about).status == 200)


def test_limits_the_memory_of_all_requests(subject: Subject) -> None:
    with subject.start("--max-memory", "1MiB") as server, server.connect() as first:
        first.sendall(subject.head(900_000) + bytes(800_000))
        wait_until(lambda: server.metric("held_bytes") == 800_000)
        padded = subject.body + b" " * 300_000
        assert server.call(subject.path, padded).refuses(503, "other requests hold")
        first.close()
        wait_until(lambda: server.metric("held_bytes") == 0)
        assert subject.is_result(server.call(subject.path, padded))
        assert server.call(subject.path, padded * 4).refuses(413, "")


def test_needs_the_token_for_all_but_the_open_paths(subject: Subject, tmp_path: Path) -> None:
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    with subject.start("--token-file", tmp_path / "token", "--allowed-host", "*") as server:
        for given in ("", "Bearer sesamo", "Bearer sesame2", "Basics sesame", "Bearer sésame"):
            answer = subject.ask(server, {"Authorization": given})
            assert answer.refuses(401, "Bearer")
            assert answer.headers["WWW-Authenticate"] == "Bearer"
        allowed = {"Authorization": "bearer sesame", "Host": "any.test"}
        assert subject.is_result(subject.ask(server, allowed))
        statuses = dict.fromkeys(subject.open_paths, 200) | {"/metrics": 401, subject.about: 401}
        assert {path: server.call(path).status for path in statuses} == statuses


def test_refuses_another_sites_page(subject: Subject, small: Server) -> None:
    assert subject.ask(small, {"Sec-Fetch-Site": "cross-site"}).refuses(403, "another site")
    assert subject.is_result(subject.ask(small, {"Sec-Fetch-Site": "same-origin"}))
    # Over plain HTTP to another machine, a browser tells only the page's origin.
    for origin in (
        "http://elsewhere.test",
        "http://gpu.test:8001",
        "http://my.gpu.test:8000",
        "null",
    ):
        headers = {"Host": "gpu.test:8000", "Origin": origin}
        assert subject.ask(small, headers).refuses(403, "another site")
    assert subject.is_result(subject.ask(small, headers | {"Origin": "http://gpu.test:8000"}))


def test_refuses_a_foreign_host(subject: Subject, plain: Server) -> None:
    own = "localhost", "LOCALHOST.:80", "app.localhost:1", "127.0.0.2:8000", "[::1]:8000", ""
    for host in own:
        assert subject.is_result(subject.ask(plain, {"Host": host})), host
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
        assert subject.ask(plain, same_origin).refuses(403, "--allowed-host")
        for path in *subject.open_paths, subject.about, "/metrics":
            assert plain.call(path, headers={"Host": host}).refuses(403, host)
    with plain.connect() as connection:
        connection.sendall(subject.head(0, "Host: localhost", "Host: rebound.test"))
        assert answer_on(connection).refuses(400, "more than one Host")


def test_answers_to_the_hosts_that_are_allowed(subject: Subject, small: Server) -> None:
    statuses = {"proxy.test": 200, "GPU.test:1": 200, "localhost": 200, "my.gpu.test": 403}
    assert {it: small.call(subject.about, None, {"Host": it}).status for it in statuses} == statuses


def test_sigterm_answers_what_has_begun_to_arrive(subject: Subject) -> None:
    whole = subject.head() + subject.body
    with subject.start() as server, contextlib.ExitStack() as stack:
        idle = stack.enter_context(server.connect())
        begun: dict[int, socket.socket] = {}
        for sent in 9, len(whole) - 9:  # In the header, and in the body
            begun[sent] = stack.enter_context(server.connect())
            begun[sent].sendall(whole[:sent])
        server.call(subject.about)  # Those three have been accepted
        server.process.send_signal(signal.SIGTERM)
        assert idle.recv(1) == b""
        with pytest.raises(ConnectionRefusedError):
            server.connect()
        for sent, connection in begun.items():
            connection.sendall(whole[sent:])
            answer = answer_on(connection)
            assert (subject.is_result(answer), answer.headers["Connection"]) == (True, "close")
        stack.close()
        assert server.process.wait(60) == 0
