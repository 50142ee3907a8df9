"""Work that is late, or whose client has left, is dropped. These loops would never end."""

import json
import socket
from collections.abc import Iterator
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

COUNT = """(int64 x) => (float y) <bool t = {1}, float zero = {0}, float one = {1}> {
    y = Loop(x, t, zero) <body = b (int64 i, bool c, float v) => (bool d, float w) {
        d = Identity(c)  w = Add(v, one) }> }"""
GATHER = """(int64 x) => (float[?,8] z) <bool t = {1}, float[8] first = {1,2,3,4,5,6,7,8}> {
    y, z = Loop(x, t, first) <body = b (int64 i, bool c, float[8] v)
        => (bool d, float[8] w, float[8] u) {
        d = Identity(c)  w = Sin(v)  u = Neg(w) }> }"""


def trips(count: int) -> dict:
    return tensor([count], [], "INT64")


ENDLESS = trips(2**62)


def send(connection: socket.socket, model: str, given: dict, **parameters: object) -> None:
    body = json.dumps({"inputs": [given], "parameters": parameters})
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())


def occupy(server: Server, connection: socket.socket) -> None:
    """Returns when the one worker is in an endless run."""
    send(connection, "count", ENDLESS)
    wait_until(lambda: server.metric("held_bytes") > 0 and server.metric("queue_length") == 0)


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    return write_models(tmp_path, {"count": COUNT, "gather": GATHER, "twice": TWICE})


@pytest.fixture
def server(folder: Path) -> Iterator[Server]:
    with serving(folder, "--max-run-memory", 20_000_000) as started:
        yield started
        assert started.infer("count", trips(20)).data == [20]
        wait_until(lambda: started.metric("held_bytes") == 0)


def test_obeys_a_requests_timeout_and_keeps_the_connection(server: Server) -> None:
    with server.connect() as connection:
        send(connection, "count", ENDLESS, timeout=200_000)
        assert answer_on(connection).refuses(504, "within its 0.2 s")
        for timeout in 0, 2**64 - 1:
            send(connection, "count", trips(30), timeout=timeout)
            assert answer_on(connection).data == [30]
    for wrong in -1, 0.5, "soon":
        answer = server.infer("count", trips(1), parameters={"timeout": wrong})
        assert answer.refuses(400, '"timeout"')


def test_no_request_outlasts_the_servers_limit(folder: Path) -> None:
    with serving(folder, "--request-timeout", 0.3) as server:
        for parameters in {}, {"timeout": 0}, {"timeout": 10**12}:
            assert server.infer("count", ENDLESS, parameters=parameters).refuses(504, "0.3 s")


def test_a_request_times_out_in_the_queue(server: Server) -> None:
    with server.connect() as running:
        occupy(server, running)
        assert server.infer("count", trips(1), parameters={"timeout": 1000}).status == 504
        assert server.metric("queue_length") == 0


def test_drops_the_work_of_clients_that_left(server: Server) -> None:
    with server.connect() as running, server.connect() as staying:
        occupy(server, running)
        with server.connect() as queued:
            send(queued, "count", ENDLESS)
            send(staying, "count", trips(50))
            wait_until(lambda: server.metric("queue_length") == 2)
        wait_until(lambda: server.metric("queue_length") == 1)
        running.close()
        assert answer_on(staying).data == [50]
    assert server.metric("request_failures_total") == 2


def test_answers_a_client_that_only_stopped_sending(server: Server) -> None:
    with server.connect() as running, server.connect() as quiet:
        occupy(server, running)
        send(quiet, "count", trips(50))
        quiet.shutdown(socket.SHUT_WR)
        wait_until(lambda: len(quiet.recv(3, socket.MSG_PEEK)) == 3)  # The server has noticed
        running.close()
        assert answer_on(quiet).data == [50]


def test_a_batch_goes_on_without_a_request_that_is_dropped(folder: Path) -> None:
    flags = "--max-batch", 3, "--batch-delay-us", 10_000_000
    with serving(folder, *flags) as server, server.connect() as first:
        send(first, "twice", tensor([1], [1, 1]))
        assert server.infer("twice", tensor([2], [1, 1]), parameters={"timeout": 1}).status == 504
        assert server.infer("twice", tensor([3, 4], [2, 1])).data == [6, 8]
        assert answer_on(first).data == [2]


def test_a_running_batch_goes_on_for_those_who_still_wait(tmp_path: Path) -> None:
    layers = " ".join(f"p{k + 1} = MatMul(p{k}, p0)" for k in range(40))
    slow = f"""(float[n,1,1] x) => (float[n] y)
        <int64[3] size = {{1,1024,1024}}, int64[2] axes = {{1,2}}> {{
        p0 = Expand(x, size) {layers} y = ReduceMax <keepdims = 0> (p40, axes) }}"""
    flags = "--max-batch", 2, "--batch-delay-us", 10_000_000
    with serving(write_models(tmp_path, {"m": slow}), *flags) as server, server.connect() as stays:
        with server.connect() as leaves:
            send(leaves, "m", tensor([0], [1, 1, 1]))
            wait_until(lambda: server.metric("queue_length") == 1)
            send(stays, "m", tensor([1 / 1024], [1, 1, 1]))
            wait_until(lambda: server.metric("queue_length") == 0)
        assert answer_on(stays).data == [1 / 1024]
        assert server.statistics("m")["execution_count"] == 1


def test_a_loop_counts_towards_the_memory_of_a_run(server: Server) -> None:
    def peak() -> int:
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024

    assert len(server.infer("gather", trips(1000)).data) == 8000
    before = peak()
    assert server.infer("gather", trips(2_000_000)).refuses(400, "a run's limit is 20000000")
    assert peak() - before < 30_000_000
