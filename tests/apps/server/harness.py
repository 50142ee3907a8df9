"""Starts a server on loopback, and speaks to it with the standard library."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[3]
PROGRAM = Path(os.environ.get("SMALTI_SERVE", ROOT / "build/bin/smalti-serve"))
TEXT_COMMAND = sys.executable, "-m", "smalti.text"
CACHE = ROOT / "build/test-cache"
DEMO = ROOT / "models/demo"

TWICE = "(float[n,k] x) => (float[n,k] y) { y = Add(x, x) }"
NEGATE = "(float[n,k] x) => (float[n,k] y) { y = Neg(x) }"
LOOK_UP = """(int64[n] x) => (float[n] y) {
    table = Constant <value = float[4] {10, 11, 12, 13}> ()  y = Gather(table, x) }"""
AWKWARD_NAME = '<img src=x onerror="document.title=1"> é%2F\\?#'


def write_models(folder: Path, models: dict[str, str]) -> Path:
    """Each key is NAME, or NAME/VERSION/model."""
    for name, text in models.items():
        path = folder / f"{name}.onnxtxt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('<ir_version: 9, opset_import: ["" : 20]> model ' + text)
    return folder


def tensor(data: list, shape: list, datatype: str = "FP32", name: str = "x") -> dict[str, Any]:
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}


def wait_until(condition: Callable[[], object]) -> None:
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    raise TimeoutError


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self) -> Any:  # noqa: ANN401
        return json.loads(self.body)

    @property
    def data(self) -> list:
        assert self.status == 200, self.body
        return self.json["outputs"][0]["data"]

    def refuses(self, status: int, words: str) -> bool:
        error = self.json["error"]  # KServe's is a string, and OpenAI's an object
        message = error if isinstance(error, str) else error["message"]
        assert (self.status, words in message) == (status, True), self.body
        return True


def answer_on(connection: socket.socket) -> Answer:
    response = http.client.HTTPResponse(connection)
    response.begin()
    return Answer(response.status, response.headers, response.read())


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    log: Callable[[], str]

    def connect(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self.port), timeout=120)

    def call(self, path: str, body: object = None, headers: dict[str, str] | None = None) -> Answer:
        """A GET; or with a body, which is bytes, an iterator of them or JSON, a POST."""
        if isinstance(body, dict | list):
            body = json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        with contextlib.closing(connection):
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())

    def infer(self, model: str, *inputs: dict[str, Any], **rest: object) -> Answer:
        return self.call(f"/v2/models/{model}/infer", {"inputs": inputs, **rest})

    def statistics(self, model: str) -> dict[str, Any]:
        return self.call(f"/v2/models/{model}/stats").json["model_stats"][-1]

    def metric(self, name: str) -> float:
        """The sum of its samples."""
        text = self.call("/metrics").body.decode()
        return sum(map(float, re.findall(rf"^smalti_{name}(?:{{.*}})? (\S+)$", text, re.MULTILINE)))


def serving(
    folder: Path, *flags: object, program: Path = PROGRAM, cache: Path = CACHE
) -> contextlib.AbstractContextManager[Server]:
    return running(program, folder, *flags, cache=cache)


def serving_text(*arguments: object) -> contextlib.AbstractContextManager[Server]:
    return running("env", f"PYTHONPATH={ROOT}/build/python", *TEXT_COMMAND, "serve", *arguments)


def environment_of() -> dict[str, str]:
    return os.environ | {"SMALTI_CACHE_DIR": str(CACHE), "PYTHONPATH": str(ROOT / "build/python")}


@contextlib.contextmanager
def running(*words: object, cache: Path = CACHE) -> Iterator[Server]:
    """Ends it with SIGTERM, after which it must exit with 0."""
    device = () if "--device" in words else ("--device", "cpu")
    command = [str(word) for word in (*words, "--port", 0, *device)]
    with tempfile.NamedTemporaryFile("a") as file:
        log = Path(file.name).read_text
        environment = os.environ | {"SMALTI_CACHE_DIR": str(cache)}
        process = subprocess.Popen(command, stderr=file, env=environment)
        try:
            wait_until(lambda: process.poll() is not None or "listening on" in log())
            listening = re.search(r"listening on http://127\.0\.0\.1:(\d+)", log())
            assert listening, log()
            yield Server(process, int(listening[1]), log)
            process.terminate()
            assert process.wait(120) == 0, log()
        finally:
            process.kill()
            process.wait()
