"""What the server and the Python package add to a run, and what batching gains.

    python -m models.benchmark.serving overhead
    python -m models.benchmark.serving batching MINILM.onnx --device cuda --precision fp16

The first needs the package, as in `./dev python`.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import re
import statistics
import subprocess
import tempfile
import timeit
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
from numpy.typing import NDArray

from models.command import DEFAULT_BINARY

TINY = """<ir_version: 9, opset_import: ["" : 20]> tiny (float[n,4] x) => (float[n,4] y) {
    sum = Add(x, x)  y = Relu(sum) }"""


@dataclass(frozen=True)
class Server:
    url: str
    pid: int


@contextlib.contextmanager
def serving(
    program: Path, folder: Path, *flags: str, cache: Path | None = None
) -> Iterator[Server]:
    command = [str(program), str(folder), "--port", "0", *flags]
    environment = os.environ | ({"SMALTI_CACHE_DIR": str(cache)} if cache else {})
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            log = ""
            for line in process.stderr or []:
                log += line
                if listening := re.search(r"listening on (\S+)", line):
                    yield Server(listening[1], process.pid)
                    return
            raise RuntimeError(log)
        finally:
            process.terminate()


def encode(inputs: dict[str, NDArray[Any]]) -> tuple[bytes, bytes]:
    """A request's JSON, and the binary tensors that follow it."""
    described = [
        {
            "name": name,
            "datatype": array.dtype.name.upper().replace("FLOAT", "FP"),
            "shape": array.shape,
            "parameters": {"binary_data_size": array.nbytes},
        }
        for name, array in inputs.items()
    ]
    head = json.dumps({"inputs": described, "parameters": {"binary_data_output": True}})
    return head.encode(), b"".join(array.tobytes() for array in inputs.values())


class Client:
    """One connection to one model."""

    def __init__(self, server: Server, model: str) -> None:
        self._connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
        self._model = model

    def _call(
        self, path: str, head: bytes | None = None, tensors: bytes = b""
    ) -> tuple[bytes, int]:
        """The response, and the length of its JSON."""
        length = "Inference-Header-Content-Length"
        if head:
            self._connection.request("POST", path, head + tensors, {length: str(len(head))})
        else:
            self._connection.request("GET", path)
        response = self._connection.getresponse()
        body = response.read()
        if response.status != 200:
            raise RuntimeError(body.decode())
        return body, int(response.headers.get(length, len(body)))

    def run(self, inputs: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        body, offset = self._call(f"/v2/models/{self._model}/infer", *encode(inputs))
        outputs = {}
        for it in json.loads(body[:offset])["outputs"]:
            element = np.dtype(it["datatype"].lower().replace("fp", "float"))
            array = outputs[it["name"]] = np.ndarray(it["shape"], element, body, offset)
            offset += array.nbytes
        return outputs

    def compilations(self) -> int:
        text = self._call("/metrics")[0].decode()
        return sum(
            map(int, re.findall(r"^smalti_compilations_total\S* (\d+)$", text, re.MULTILINE))
        )


def load(
    arguments: argparse.Namespace,
    url: str,
    model: str,
    inputs: dict[str, NDArray[Any]],
    clients: int,
) -> dict[str, int]:
    """What clients.cpp measures, on up to half the cores."""
    head, tensors = encode(inputs)
    header = (
        f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\n"
        f"Inference-Header-Content-Length: {len(head)}\r\n"
        f"Content-Length: {len(head) + len(tensors)}\r\n\r\n"
    )
    threads = min(clients, max(len(os.sched_getaffinity(0)) // 2, 1))
    words = arguments.clients, url.rpartition(":")[2], clients, threads, arguments.seconds
    output = subprocess.check_output(list(map(str, words)), input=header.encode() + head + tensors)
    figures: dict[str, int] = json.loads(output)
    return figures


def overhead(arguments: argparse.Namespace, folder: Path) -> None:
    import onnxruntime

    import smalti

    model = folder / "tiny.onnx"
    onnx.save(onnx.parser.parse_model(TINY), model)
    feed = {"x": np.ones((1, 4), np.float32)}
    providers = ["CPUExecutionProvider"]
    timers = {
        engine.__name__: timeit.Timer(
            "run(None, feed)",
            globals={"run": engine.InferenceSession(model, providers=providers).run, "feed": feed},
        )
        for engine in (smalti, onnxruntime)
    }
    # In turn, so that both meet the same machine.
    rounds = [[timer.timeit(200) / 200 for timer in timers.values()] for _ in range(500)]
    for name, times in zip(timers, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(times) * 1e6:.2f} us a call")
    with serving(arguments.program, folder, "--device", "cpu", "--shape", "tiny/x=1x4") as server:
        print("a round trip:", load(arguments, server.url, "tiny", feed, 1))


def pool_tokens(graph: onnx.GraphProto) -> None:
    """Makes the only output the mean of the first over its tokens: one embedding for each text."""
    tokens = graph.output[0]
    graph.initializer.append(onnx.numpy_helper.from_array(np.array([1]), "token_axis"))
    graph.node.append(
        onnx.helper.make_node("ReduceMean", [tokens.name, "token_axis"], ["pooled"], keepdims=0)
    )
    tokens.name = "pooled"
    del tokens.type.tensor_type.shape.dim[1], graph.output[1:]


def batching(arguments: argparse.Namespace, folder: Path) -> None:
    model = onnx.load(arguments.model)
    if arguments.pooled:
        pool_tokens(model.graph)
    names = [port.name for port in model.graph.input]
    flags = ["--device", arguments.device, "--precision", arguments.precision]
    for tokens in arguments.tokens:
        onnx.save(model, folder / f"{tokens}.onnx")
        flags += [f"--shape={tokens}/{name}=1..{arguments.rows}x{tokens}" for name in names]
    flags += [f"--workers={arguments.workers}", f"--batch-delay-us={arguments.delay}"]
    for rows, clients in ((1, [1, 256]), (arguments.rows, [256])):
        with serving(arguments.program, folder, *flags, f"--max-batch={rows}") as server:
            for tokens, count in itertools.product(arguments.tokens, clients):
                inputs = {name: np.ones((1, tokens), np.int64) for name in names}
                rates = [
                    load(arguments, server.url, str(tokens), inputs, count)["per_second"]
                    for _ in range(arguments.samples if count > 1 else 1)
                ]
                print(
                    f"{tokens} tokens, --max-batch {rows}, {count} clients: "
                    f"{statistics.median(rates):.0f} a second, the median of {rates}"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=DEFAULT_BINARY.with_name("smalti-serve"))
    parser.add_argument("--clients", type=Path, default=DEFAULT_BINARY.with_name("smalti_clients"))
    parser.add_argument("--seconds", type=int, default=3, help="for each sample")
    commands = parser.add_subparsers(required=True)
    commands.add_parser("overhead").set_defaults(measure=overhead)
    batched = commands.add_parser("batching")
    batched.set_defaults(measure=batching)
    batched.add_argument("model", type=Path, help="one whose inputs are int64 [batch, tokens]")
    batched.add_argument("--device", default="auto")
    batched.add_argument("--precision", default="fp32")
    batched.add_argument("--tokens", type=int, nargs="+", default=[32, 128])
    batched.add_argument("--pooled", action="store_true", help="average tokens; from opset 18")
    batched.add_argument("--rows", type=int, default=64, help="the most in a batch")
    batched.add_argument("--workers", type=int, default=0, help="as the server's flag")
    batched.add_argument("--delay", type=int, default=0, help="the server's --batch-delay-us")
    batched.add_argument("--samples", type=int, default=5, help="for each figure of many clients")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments.measure(arguments, Path(folder))


if __name__ == "__main__":
    main()
