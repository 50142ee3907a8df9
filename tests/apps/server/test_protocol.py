"""KServe v2: what is asked, and what is answered."""

import gzip
import json
import math
import struct
import subprocess
import zlib
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest

from tests.apps.server.harness import (
    AWKWARD_NAME,
    DEMO,
    LOOK_UP,
    NEGATE,
    PROGRAM,
    ROOT,
    TWICE,
    Answer,
    Server,
    serving,
    tensor,
    write_models,
)

INFER = "/v2/models/twice/infer"
JSON_LENGTH = "Inference-Header-Content-Length"
# Each datatype's ONNX type, NumPy type and edge values.
TYPES = {
    "BOOL": ("bool", "?", [True, False]),
    "INT8": ("int8", "i1", [-128, 127]),
    "UINT16": ("uint16", "u2", [0, 65535]),
    "INT64": ("int64", "i8", [-(2**63), 2**63 - 1]),
    "UINT64": ("uint64", "u8", [0, 2**64 - 1]),
    "FP16": ("float16", "f2", [-65504, 0.5]),
    "FP32": ("float", "f4", [0.1, 3.4028235e38]),
    "FP64": ("double", "f8", [0.1, -2.2250738585072014e-308]),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    models = {
        "twice": TWICE,
        "look-up": LOOK_UP,
        "versioned/2/model": TWICE,
        "versioned/10/model": NEGATE,
        "._twice": "what macOS leaves",
        AWKWARD_NAME: NEGATE,
        "text": "(string[n] x) => (string[n] y) { y = StringConcat(x, x) }",
        "pair": "(float[2] a, float b) => (float[2] sum, float[2] less) {\
            sum = Add(a, b)  less = Sub(a, b) }",
    }
    for datatype, (name, _, _) in TYPES.items():
        models[datatype] = f"({name}[2] x) => ({name}[2] y) {{ y = Identity(x) }}"
    with serving(write_models(tmp_path_factory.mktemp("models"), models)) as started:
        yield started


def binary(server: Server, model: str, datatype: str, shape: list, data: bytes) -> bytes:
    described = {"name": "x", "datatype": datatype, "shape": shape}
    described["parameters"] = {"binary_data_size": len(data)}
    head = json.dumps({"inputs": [described], "parameters": {"binary_data_output": True}}).encode()
    answer = server.call(f"/v2/models/{model}/infer", head + data, {JSON_LENGTH: str(len(head))})
    assert answer.status == 200, answer.body
    length = int(answer.headers[JSON_LENGTH])
    (output,) = json.loads(answer.body[:length])["outputs"]
    assert output["parameters"]["binary_data_size"] == len(answer.body) - length
    return answer.body[length:]


def test_describes_itself_and_its_models(server: Server) -> None:
    assert server.call("/v2/health/live").status == server.call("/v2/health/ready").status == 200
    assert "statistics" in server.call("/v2").json["extensions"]
    metadata = server.call("/v2/models/versioned").json
    assert metadata["versions"] == ["2", "10"]
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, -1]}]
    batched, whole = (server.call(f"/v2/models/{name}/config").json for name in ("twice", "pair"))
    assert (batched["max_batch_size"], batched["input"][0]["dims"]) == (64, [-1])
    assert (whole["max_batch_size"], whole["input"][0]["dims"]) == (0, [2])
    index = server.call("/v2/repository/index", b"").json
    assert {"name": "versioned", "version": "10", "state": "READY"} in index
    assert len(index) == len(server.call("/v2/models/stats").json["model_stats"])


def test_serves_every_path_of_its_openapi_description(server: Server) -> None:
    for path, item in server.call("/openapi.json").json["paths"].items():
        body = {"inputs": [tensor([1], [1, 1])]} if "post" in item else None
        assert server.call(path.format(model="versioned", version=2), body).status == 200, path


def test_takes_the_newest_version_unless_told(server: Server) -> None:
    answer = server.infer("versioned", tensor([3], [1, 1]), id="a\n")
    assert (answer.data, answer.json["model_version"], answer.json["id"]) == ([-3], "10", "a\n")
    assert server.infer("versioned/versions/2", tensor([3], [1, 1])).data == [6]


@pytest.mark.parametrize("datatype", TYPES)
def test_keeps_edge_values(server: Server, datatype: str) -> None:
    _, dtype, values = TYPES[datatype]
    assert server.infer(datatype, tensor(values, [2], datatype)).data == values
    data = np.array(values, dtype).tobytes()
    assert binary(server, datatype, datatype, [2], data) == data


def test_has_words_for_what_json_lacks(server: Server) -> None:
    answer = server.infer(
        "twice", tensor([math.nan, -math.inf, "Infinity", -0.0], [1, 4]), id="NaN"
    )
    assert str(answer.data) == "['NaN', '-Infinity', 'Infinity', -0.0]"
    assert answer.json["id"] == "NaN"


def test_has_strings(server: Server) -> None:
    assert server.infer("text", tensor(['é"', ""], [2], "BYTES")).data == ['é"é"', ""]
    packed = binary(server, "text", "BYTES", [1], struct.pack("<I", 2) + b"\xff\0")
    assert packed == struct.pack("<I", 4) + b"\xff\0\xff\0"


def test_takes_nested_scalar_and_empty_tensors(server: Server) -> None:
    assert server.infer("twice", tensor([[1, 2], [3, 4]], [2, 2])).data == [2, 4, 6, 8]
    assert server.infer("twice", tensor([], [0, 2])).json["outputs"][0]["shape"] == [0, 2]
    inputs = tensor([1], [], name="b"), tensor([5, 6], [2], name="a")
    assert server.infer("pair", *inputs, outputs=[{"name": "less"}]).data == [4, 5]


def test_takes_a_body_of_raw_elements(server: Server) -> None:
    def raw(model: str, data: bytes) -> Answer:
        return server.call(f"/v2/models/{model}/infer", data, {JSON_LENGTH: "0"})

    answer = raw("twice", struct.pack("<3f", 1, 2, 3))
    length = int(answer.headers[JSON_LENGTH])
    assert json.loads(answer.body[:length])["outputs"][0]["shape"] == [1, 3]
    assert answer.body[length:] == struct.pack("<3f", 2, 4, 6)
    assert raw("look-up", struct.pack("<2q", 3, 0)).body.endswith(struct.pack("<2f", 13, 10))
    assert raw("twice", bytes(13)).refuses(400, "takes 12 bytes, and 13 are given")
    assert raw("pair", bytes(8)).refuses(400, "one input")


def test_finds_models_where_triton_does(tmp_path: Path) -> None:
    write_models(tmp_path, {"large/1/model.onnxtxt/model": TWICE, "loose/model": TWICE})
    (tmp_path / "SHAPES.ONNX").symlink_to(DEMO / "shapes.onnx")
    with serving(tmp_path) as server:
        assert [model["name"] for model in server.call("/v2/repository/index", b"").json] == [
            "SHAPES",
            "large",
        ]
        assert "loose/model.onnxtxt is not served" in server.log()


def test_classifies(server: Server) -> None:
    outputs = [{"name": "y", "parameters": {"classification": 2}}]
    answer = server.infer("twice", tensor([1, 3, 2, 6, 5, 4], [2, 3]), outputs=outputs)
    assert answer.data == ["6.000000:1", "4.000000:2", "12.000000:0", "10.000000:1"]


def test_classifies_each_row_of_a_model_that_is_not_batched(tmp_path: Path) -> None:
    shapes = {"two": "2,3", "one": "1,6", "flat": "6"}
    models = {k: f"(float[{v}] x) => (float[{v}] y) {{ y = Abs(x) }}" for k, v in shapes.items()}
    models["free"] = "(float[n,k] x) => (float[n,k] y) { y = Trilu(x) }"
    outputs = [{"name": "y", "parameters": {"classification": 1}}]
    with serving(write_models(tmp_path, models)) as server:
        for model, shape, expected in [
            ("two", [2, 3], ([2, 1], ["3.000000:1", "6.000000:0"])),
            ("free", [2, 3], ([2, 1], ["3.000000:1", "5.000000:1"])),
            ("free", [1, 6], ([1, 1], ["6.000000:3"])),
            ("one", [1, 6], ([1], ["6.000000:3"])),
            ("flat", [6], ([1], ["6.000000:3"])),
        ]:
            answer = server.infer(model, tensor([1, 3, 2, 6, 5, 4], shape), outputs=outputs)
            assert (answer.json["outputs"][0]["shape"], answer.data) == expected


def test_takes_compressed_and_chunked_bodies(server: Server) -> None:
    body = json.dumps({"inputs": [tensor(list(range(50_000)), [1, 50_000])]}).encode()
    for encoding, encoded in {
        "gzip": gzip.compress(body),
        "deflate": zlib.compress(body),
        "identity": iter([body[:9], body[9:]]),
    }.items():
        answer = server.call(INFER, encoded, {"Content-Encoding": encoding})
        assert answer.data == list(range(0, 100_000, 2))
    cut = gzip.compress(body)[:-9]
    assert server.call(INFER, cut, {"Content-Encoding": "gzip"}).refuses(400, "not whole gzip")
    assert server.call(INFER, body, {"Content-Encoding": "br"}).refuses(415, "gzip")


def test_a_name_stays_text(server: Server) -> None:
    answer = server.infer(quote(AWKWARD_NAME, safe=""), tensor([1], [1, 1]))
    assert (answer.data, answer.json["model_name"]) == ([-1], AWKWARD_NAME)
    label = AWKWARD_NAME.replace("\\", "\\\\").replace('"', '\\"')
    assert f'smalti_runs_total{{model="{label}",version="1"}} 1\n' in (
        server.call("/metrics").body.decode()
    )
    assert server.call("/v2/models/%FF%0D%0A").refuses(404, 'no model "\ufffd\r\n"')


def test_loads_a_plugin(tmp_path: Path) -> None:
    (tmp_path / "m.onnxtxt").symlink_to(ROOT / "apps/examples/plugin.onnxtxt")
    with serving(tmp_path, "--plugin", ROOT / "build/lib/libexample_plugin.so") as server:
        inputs = tensor([1] * 96, [1, 96]), tensor([0] * 96 * 40, [96, 40], name="w")
        assert server.infer("m", *inputs).data == pytest.approx([1 / 40] * 40)


def sized(size: object) -> dict:
    return tensor(None, [1, 1]) | {"parameters": {"binary_data_size": size}}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not JSON"),
        (b'{"inputs": "\xff"}', "not JSON"),
        (b'{"inputs": [1e999]}', "not JSON"),
        ([], "where an object must"),
        ({}, '"inputs" is missing'),
        ({"inputs": {}}, '"inputs" is an object'),
        ({"inputs": []}, 'input "x" is missing'),
        ({"inputs": [tensor([1], [1, 1], name="z")]}, 'no input "z"; it has "x"'),
        ({"inputs": [tensor([1], [1, 1])] * 2}, "given twice"),
        ({"inputs": [tensor([1], [1, 1], "FP64")]}, 'its datatype is FP32, not "FP64"'),
        ({"inputs": [tensor([1], [1])]}, "it has 2 dimensions"),
        ({"inputs": [tensor([1], [-1, -1])]}, "a dimension is -1"),
        ({"inputs": [tensor([1], [1, 1.5])]}, "1.5 is not a whole number"),
        ({"inputs": [tensor([1], [1] * 17)]}, "over 16 dimensions"),
        ({"inputs": [tensor([1], [1, 2])]}, 'has 2 elements, and "data" has 1'),
        ({"inputs": [tensor([[1], [2]], [1, 2])]}, "not as the shape says"),
        ({"inputs": [tensor([None], [1, 1])]}, "null is not a number"),
        ({"inputs": [tensor([1e39], [1, 1])]}, "out of range"),
        ({"inputs": [tensor(None, [1, 1])]}, 'either "data" or'),
        ({"inputs": [sized(4)]}, "it needs 4 bytes, and 0 are left"),
        ({"inputs": [sized(0)]}, "takes 4 bytes, and 0 are given"),
        ({"inputs": [sized(-4)]}, "whole number"),
        ({"inputs": [], "outputs": [{"name": "z"}]}, 'no output "z"'),
        ({"inputs": [], "outputs": [{"name": "y"}] * 2}, "asked for twice"),
        ({"inputs": [], "parameters": {"sequence_id": 7}}, "sequences"),
    ],
)
def test_names_what_is_wrong(server: Server, body: object, words: str) -> None:
    assert server.call(INFER, body).refuses(400, words)


def test_refuses_other_mistakes(server: Server) -> None:
    assert server.infer("INT8", tensor([128, 0], [2], "INT8")).refuses(400, "128 is out of range")
    assert server.infer("INT8", tensor([0] * 3, [3], "INT8")).refuses(400, "must be 2")
    inputs = tensor([1], [1], name="b"), tensor([5, 6], [2], name="a")
    assert server.infer("pair", *inputs).refuses(400, '"b": it has 0 dimensions, and 1 are given')
    assert server.infer("look-up", tensor([4], [1], "INT64")).refuses(400, "index is out of range")
    body = json.dumps({"inputs": [sized(4)]}).encode()
    assert server.call(INFER, body, {JSON_LENGTH: "999"}).refuses(400, JSON_LENGTH)
    assert server.call(INFER, body + bytes(5), {JSON_LENGTH: str(len(body))}).refuses(400, "follow")
    assert server.call("/v2/models/twice/versions/2").refuses(404, 'no version "2"')
    assert server.call("/v2/models/twice%2").refuses(400, "hexadecimal")
    assert server.call("/v2/models/../../etc/passwd").refuses(404, "no model")
    assert server.call("/elsewhere").refuses(404, "no such path")
    assert server.call(INFER).headers["Allow"] == "POST"


@pytest.mark.parametrize(
    ("models", "flags", "status", "words"),
    [
        ({}, [], 2, "has no NAME.onnx"),
        ({"a": "nonsense"}, [], 2, "a.onnxtxt"),
        ({"a": TWICE, "a/1/model": TWICE}, [], 2, 'both version 1 of "a"'),
        ({"a": TWICE}, ["--shape", "b/x=1x1"], 2, 'names "b"'),
        ({"a": TWICE}, ["--max-body", "much"], 2, "--max-body"),
        ({"a": TWICE}, ["--allowed-host", "*.test"], 2, "one whole name"),
        ({"a": TWICE}, ["--token-file", "/dev/null"], 2, "one word"),
        ({"a": "(float[1] x) => (seq(float[1]) y) { y = SequenceConstruct(x) }"}, [], 3, "KServe"),
    ],
)
def test_says_why_it_cannot_start(
    tmp_path: Path, models: dict[str, str], flags: list[str], status: int, words: str
) -> None:
    command = [PROGRAM, write_models(tmp_path, models), "--port", "0", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, words in done.stderr) == (status, True), done.stderr
