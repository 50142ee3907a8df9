"""Many keep-alive clients, one request in ten of them malformed."""

import argparse
import asyncio
import json
import os
import re
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from models.benchmark.serving import load
from tests.apps.server.harness import ROOT, TWICE, Server, serving, write_models

CLIENTS = 256
# Each answer depends on its own request's every number.
MODEL = """(int64[n] which, float[n,k] x) => (float[n,k] y) {
    table = Constant <value = float[4,1] {1, 2, 3, 4}> ()
    factor = Gather(table, which)  y = Mul(x, factor) }"""


def exchange(number: int) -> tuple[bytes, bytes, list[float] | None]:
    """A request's headers and body, and its answer if it has one."""
    rows, width, which = 1 + number % 3, 2 + number % 7 // 6, number % 4
    values = [float(number + i) for i in range(rows * width)]
    fault = number // 10 % 5 if number % 10 == 0 else None
    x = {"name": "x", "datatype": "FP32", "shape": [rows, width + (fault == 0)]}
    indices = [99 if fault == 1 else which] * rows  # Only the run can find this one
    inputs = [{"name": "which", "datatype": "INT64", "shape": [rows], "data": indices}, x]
    packed = struct.pack(f"<{len(values)}f", *values) if number % 11 < 5 else b""
    x |= {"parameters": {"binary_data_size": len(packed)}} if packed else {"data": values}
    request = {"id": str(number), "inputs": inputs[: 1 if fault == 2 else 2]}
    text = json.dumps(request).encode()
    text = {3: text[:-3], 4: b"[" * 50}.get(fault, text)
    headers = b"Inference-Header-Content-Length: %d\r\n" % len(text)
    expected = [value * (which + 1) for value in values] if fault is None else None
    return headers, text + packed, expected


async def client(server: Server, numbers: range) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    for number in numbers:
        headers, body, expected = exchange(number)
        head = b"POST /v2/models/m/infer HTTP/1.1\r\nContent-Length: %d\r\n" % len(body)
        writer.write(head + headers + b"\r\n" + body)
        head = await reader.readuntil(b"\r\n\r\n")
        answer = json.loads(await reader.readexactly(int(re.search(rb"Length: (\d+)", head)[1])))
        if expected is None:
            assert head.startswith(b"HTTP/1.1 400") and answer["error"], (number, answer)
        else:
            assert (answer["id"], answer["outputs"][0]["data"]) == (str(number), expected)
    writer.close()


def send(server: Server, numbers: range) -> int:
    """Returns the server's resident bytes afterwards."""

    async def all_clients() -> None:
        await asyncio.gather(*(client(server, numbers[k::CLIENTS]) for k in range(CLIENTS)))

    asyncio.run(all_clients())
    pages = Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]
    return int(pages) * os.sysconf("SC_PAGESIZE")


def test_every_answer_is_right(tmp_path: Path) -> None:
    with serving(write_models(tmp_path, {"m": MODEL}), "--workers", 3) as server:
        send(server, range(3000))
        statistics = server.statistics("m")
    assert statistics["inference_stats"]["success"]["count"] == 2700
    assert statistics["execution_count"] < 2700


@pytest.mark.full
def test_memory_is_flat_over_100_000_requests(tmp_path: Path) -> None:
    flags = "--workers", 2, "--shape", "m/x=1..64x2..4"  # So that compiling is over at the start
    with serving(write_models(tmp_path, {"m": MODEL}), *flags) as server:
        resident = [send(server, range(k, k + 20_000)) for k in range(0, 100_000, 20_000)]
        assert server.statistics("m")["inference_stats"]["success"]["count"] == 90_000
    print("resident MiB:", [round(size / 2**20, 1) for size in resident])
    assert resident[-1] - resident[0] < 4 * 2**20  # 52 bytes for each request


def test_the_benchmarks_clients_count_only_right_answers(tmp_path: Path) -> None:
    arguments = argparse.Namespace(clients=ROOT / "build/bin/smalti_clients", seconds=1)
    feed = {"x": np.ones((1, 100_000), np.float32)}  # Its response takes several reads
    with serving(write_models(tmp_path, {"m": TWICE}), "--shape", "m/x=1..4x100000") as server:
        url = f"http://127.0.0.1:{server.port}"
        counted = load(arguments, url, "m", feed, 3)["per_second"]
        assert 0 < counted <= server.statistics("m")["inference_stats"]["success"]["count"] - 3
        with pytest.raises(subprocess.CalledProcessError):
            load(arguments, url, "absent", feed, 1)
