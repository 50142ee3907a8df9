"""smalti.InferenceSession, against ONNX Runtime's where the two are meant to agree."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx.parser
import onnxruntime
import pytest

import smalti
from tests.apps.python.small_models import ADD, DEMO, ROOT, A, session_of


class Foreign:
    """Another library's tensor, known only through DLPack."""

    def __init__(self, array: np.ndarray) -> None:
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


def test_changing_the_import_is_enough() -> None:
    def program(ort: Any) -> tuple[object, np.ndarray]:  # noqa: ANN401
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        session = ort.InferenceSession(str(DEMO), options, providers=["CPUExecutionProvider"])
        ports = [(p.name, p.type, p.shape) for p in session.get_inputs() + session.get_outputs()]
        pixels = np.random.default_rng(0).random(ports[0][2], np.float32)
        facts = ports, session.get_providers(), session.get_modelmeta().graph_name
        return facts, session.run(None, {ports[0][0]: pixels})[0]

    (facts, scores), (expected_facts, expected) = program(smalti), program(onnxruntime)
    assert facts == expected_facts
    np.testing.assert_allclose(scores, expected, rtol=1e-3, atol=1e-5, strict=True)


def test_gives_the_outputs_asked_for_and_never_overwrites_them() -> None:
    session = session_of(ADD)
    results = [session.run(["less", "sum"], {"b": A * k, "a": A}) for k in range(8)]
    del session
    for k, (less, total) in enumerate(results):
        np.testing.assert_array_equal(less, A - A * k, strict=True)
        np.testing.assert_array_equal(total, A + A * k, strict=True)
        total += 1  # It is the caller's


@pytest.mark.parametrize(
    "value",
    [
        A.tolist(),
        np.asfortranarray(A),
        np.repeat(A, 2, axis=1)[:, ::2],
        A.astype(">f4"),
        np.frombuffer(A.tobytes(), np.float32).reshape(2, 3),
        np.frombuffer(b"\0" + A.tobytes(), np.float32, offset=1).reshape(2, 3),
        A.view(type("Subclass", (np.ndarray,), {})),
        Foreign(A),
    ],
    ids=["list", "fortran", "strided", "swapped", "read-only", "unaligned", "subclass", "dlpack"],
)
def test_takes_arrays_however_they_lie(value: object) -> None:
    np.testing.assert_array_equal(session_of(ADD).run(None, {"a": value, "b": A})[0], 2 * A)


@pytest.mark.parametrize(
    ("element", "dtype"),
    [
        *[(name, name) for name in ["bool", "int8", "uint16", "int32", "uint64", "float16"]],
        ("double", "float64"),
        ("bfloat16", ml_dtypes.bfloat16),
    ],
)
@pytest.mark.parametrize("shape", [(), (0,), (5,)])
def test_keeps_types_and_shapes(element: str, dtype: str, shape: tuple[int, ...]) -> None:
    port = element + ("[n]" if shape else "")
    session = session_of(f"({port} x) => ({port} y) {{ y = Identity(x) }}")
    value = np.full(shape, 3).astype(dtype)
    assert session.get_inputs()[0].type == f"tensor({element})"
    np.testing.assert_array_equal(session.run(None, {"x": value})[0], value, strict=True)


def test_has_strings_sequences_and_optionals() -> None:
    session = session_of("""(string[n] s, seq(float[k]) q, optional(float[2]) o)
        => (string[n] t, seq(float[k]) r, bool has) {
        t = StringConcat(s, s)  r = SequenceErase(q)  has = OptionalHasElement(o) }""")
    types = ["tensor(string)", "seq(tensor(float))", "optional(tensor(float))"]
    assert [port.type for port in session.get_inputs()] == types
    twice, rest, has = session.run(None, {"s": ["é", b"b"], "q": [A[0], A[1]]})
    assert (twice.tolist(), [item.tolist() for item in rest]) == (["éé", "bb"], [[0, 1, 2]])
    assert not has
    assert session.run(["has"], {"s": ["a"], "q": [A[0]], "o": A[0, :2]})[0]


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {"a": A}, 'input "b" is missing'),
        (None, {"a": A, "b": A, "c": A}, 'no input \'c\'; it has "a" "b"'),
        (["total"], {"a": A, "b": A}, "no output 'total'"),
        (None, {"a": A, "b": A.astype("f8")}, '"b" is float64, and the model\'s is float32'),
        (None, {"a": A, "b": Foreign(A.astype("i4"))}, '"b" must hold float32'),
        (None, {"a": A, "b": Foreign(A.T)}, '"b" must be contiguous'),
        (None, {"a": A, "b": None}, '"b" is a NoneType'),
        (None, {"a": A, "b": [[1, 2, 3], [4]]}, '"b": .*inhomogeneous'),
        (None, {"a": A, "b": A.T}, '"b"'),
    ],
)
def test_names_what_is_wrong(names: list[str] | None, feed: dict, message: str) -> None:
    session = session_of(ADD)
    with pytest.raises(smalti.InvalidInput, match=message):
        session.run(names, feed)
    assert session.run(None, {"a": A, "b": A})[1].sum() == 0


def test_does_not_round_a_list_to_integers() -> None:
    session = session_of("(int32[1] x) => (int32[1] y) { y = Neg(x) }")
    assert session.run(None, {"x": [2.0]})[0] == -2
    for value in ([2.5], [2**40]):
        with pytest.raises(smalti.InvalidInput):
            session.run(None, {"x": value})


def test_refuses_what_it_cannot_load() -> None:
    with pytest.raises(smalti.InvalidInput, match="not an ONNX model"):
        smalti.InferenceSession(b"<html>")
    with pytest.raises(smalti.InvalidInput, match=r"absent\.onnx"):
        smalti.InferenceSession(Path("absent.onnx"))


def test_loads_a_plugin() -> None:
    smalti.load_plugin(ROOT / "build/lib/libexample_plugin.so")
    session = smalti.InferenceSession(ROOT / "apps/examples/plugin.onnxtxt", device="cpu")
    feed = {"x": np.ones((1, 96), np.float32), "w": np.zeros((96, 40), np.float32)}
    np.testing.assert_allclose(session.run(None, feed)[0], np.full((1, 40), 1 / 40), rtol=1e-6)


def test_limits_shapes() -> None:
    session = session_of(ADD, shapes={"a": [(1, 2), 3]})
    session.run(None, {"a": A, "b": A})
    with pytest.raises(smalti.InvalidInput):
        session.run(None, {"a": np.tile(A, (2, 1)), "b": np.tile(A, (2, 1))})


def test_shares_memory_through_dlpack() -> None:
    session = session_of(ADD)
    (total,) = session.run_dlpack(["sum"], {"a": Foreign(A), "b": A})
    assert np.shares_memory(np.from_dlpack(total), np.from_dlpack(total))
    np.testing.assert_array_equal(session.run(None, {"a": total, "b": A})[0], 3 * A)

    outputs = np.zeros((2, 2, 3), np.float32)
    session.run_into({"sum": outputs[0], "less": Foreign(outputs[1])}, {"a": 3 * A, "b": A})
    np.testing.assert_array_equal(outputs, [4 * A, 2 * A])
    outputs.flags.writeable = False
    with pytest.raises(smalti.InvalidInput, match="writable"):
        session.run_into({"sum": outputs[0], "less": outputs[1]}, {"a": A, "b": A})


def test_keeps_states() -> None:
    session = session_of(ADD, state={"b": "sum"})
    assert [port.name for port in session.get_inputs() + session.get_states()] == ["a", "b"]
    for k in range(3):
        np.testing.assert_array_equal(session.run(None, {"a": A})[0], A - k * A)
    np.testing.assert_array_equal(session.with_new_states().run(None, {"a": A})[0], A)
    np.testing.assert_array_equal(session.read_state("b"), 3 * A)
    session.write_state("b", A)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: session.run(None, {"a": A}), range(99)))
    np.testing.assert_array_equal(session.read_state("b"), 100 * A)
    session.reset_states()
    np.testing.assert_array_equal(session.run(None, {"a": A})[0], A)


def test_a_state_may_not_outgrow_its_declared_size() -> None:
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        m (float[n] x, float[2] past) => (float[] y, float[] present) {
            y = Neg(past)  present = Identity(x) }""")
    session = smalti.InferenceSession(model.SerializeToString(), state={"past": "present"})
    session.run(None, {"x": np.ones(2, np.float32)})
    with pytest.raises(smalti.InvalidInput, match="would become"):
        session.run(None, {"x": np.zeros(3, np.float32)})
    np.testing.assert_array_equal(session.read_state("past"), [1, 1])


def test_steps_after_a_padded_prompt_of_group_query_attention() -> None:
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 20, "com.microsoft" : 1]> model
        (float[b,n,64] x, int32[b,t] mask, float[b,1,p,16] past_k, float[b,1,p,16] past_v)
        => (float[b,n,32] y, float[b,1,t,16] present_k, float[b,1,t,16] present_v)
        <int64[1] along = {1}, int32 one = {1}> {
          lengths = ReduceSum<keepdims = 0>(mask, along)  lasts = Sub(lengths, one)
          width = Shape<start = 1>(mask)  total = Cast<to = 6>(width)
          y, present_k, present_v = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1>(x, "", "", past_k, past_v, lasts, total)
        }""").SerializeToString()
    session = smalti.InferenceSession(model, device="cpu", state={"past_*": "present_*"})
    peer = onnxruntime.InferenceSession(model)
    random = np.random.default_rng(0)
    for prompt in ([[1, 1, 0, 0], [1, 1, 1, 1]], [[1, 1, 1, 1], [1, 1, 1, 1]]):
        session.reset_states()
        mask, tokens = np.array(prompt, np.int32), 4
        keys = values = np.zeros((2, 1, 0, 16), np.float32)
        for _ in range(4):
            feed = {"x": random.normal(size=(2, tokens, 64)).astype(np.float32), "mask": mask}
            y, keys, values = peer.run(None, feed | {"past_k": keys, "past_v": values})
            real = mask[:, -tokens:] > 0
            np.testing.assert_allclose(session.run(None, feed)[0][real], y[real], atol=1e-5)
            mask, tokens = np.pad(mask, [(0, 0), (0, 1)], constant_values=1), 1


def test_threads_share_a_session() -> None:
    session = session_of(ADD)

    def right(k: int) -> bool:
        rows = np.full((1 + k % 4, 3), k, np.float32)
        return bool((session.run(None, {"a": rows, "b": rows})[0] == 2 * k).all())

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(right, range(2000)))


def test_releases_the_gil() -> None:
    """With no switching between threads, the other one can count only while a run lets it."""
    session = session_of(ADD)
    go, counted = threading.Event(), []
    thread = threading.Thread(target=lambda: counted.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        thread.start()
        go.set()
        rows = np.zeros((100_000, 3), np.float32)
        for _ in range(10_000):
            if counted:
                break
            session.run(None, {"a": rows, "b": rows})
        assert counted
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_bytes_are_given_their_precision() -> None:
    with pytest.raises(smalti.Unsupported, match="tf32 needs a GPU"):
        session_of("(float[n] x) => (float[n] y) { y = Neg(x) }", precision="tf32")
