"""Providers, options, OrtValue and IOBinding. What takes `ort` also runs on ONNX Runtime itself."""

import importlib
import queue
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest

import smalti
from tests.apps.python.small_models import ADD, DEMO, A, serialised, session_of

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
GPU = next((name for name in smalti.devices() if name != "cpu"), "")
on_both = pytest.mark.parametrize("ort", [smalti, onnxruntime], ids=lambda ort: ort.__name__)
on_a_gpu = pytest.mark.skipif(not GPU, reason="there is no GPU, and no OpenCL device")


def adder(ort: ModuleType, options: object = None) -> Any:  # noqa: ANN401
    return ort.InferenceSession(serialised(ADD), options, providers=[CPU])


def test_goes_on_to_the_next_provider_and_says_so() -> None:
    absent = ["DmlExecutionProvider", (CUDA, {"device_id": 99})]
    with pytest.warns(match=f"; using {CPU}") as warned:
        session = smalti.InferenceSession(DEMO, providers=[*absent, CPU])
    assert session.get_provider_options() == {CPU: {}}
    assert [warning.filename for warning in warned] == [__file__] * 2
    assert str(warned[1].message).startswith(f"{CUDA}: ")

    with pytest.raises(
        smalti.Unsupported, match=r"DmlExecutionProvider: .*; CUDAExecutionProvider: "
    ):
        session.set_providers(absent)
    assert session.run(None, {"image": np.zeros((1, 3, 32, 32), "f4")})[0].shape == (1, 8)
    with pytest.raises(smalti.InvalidInput, match="providers is a list"):
        session.set_providers(CPU)


def test_offers_only_real_gpus_that_can_be_used(monkeypatch: pytest.MonkeyPatch) -> None:
    found = [("cpu", "", True, ""), ("hip:0", "", False, "too old"), ("opencl:0", "PoCL", True, "")]
    monkeypatch.setattr(smalti._native, "devices", lambda: found)
    assert (smalti.get_available_providers(), smalti.get_device()) == ([CPU], "CPU")
    assert list(smalti.devices()) == ["cpu", "opencl:0"]
    found.append(("cuda:0", "", False, ""))
    assert (smalti.get_available_providers(), smalti.get_device()) == ([CUDA, CPU], "GPU")


def test_passes_over_a_gpu_that_cannot_run_the_model() -> None:
    def load(device: str, request: object) -> str:
        if device != "cpu":
            raise smalti.Unsupported("it lacks float64")
        return device

    with pytest.warns(match="it lacks float64; using CPU"):
        requests = smalti._providers.requests_of([CUDA, CPU], [{"device_id": "1"}, {}], {})
        assert smalti._providers.load_on_first(requests, load)[0] == "cpu"


def test_does_not_take_a_broken_model_for_a_missing_device() -> None:
    with pytest.raises(smalti.InvalidInput, match="not an ONNX model"):
        smalti.InferenceSession(b"text", providers=[(CUDA, {"device_id": 99}), CPU])


def test_sets_providers_from_another_folder(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(DEMO.parent)
    session = smalti.InferenceSession(DEMO.name)
    monkeypatch.chdir(Path.home())
    session.set_providers([CPU])
    assert (session.get_providers(), session._model_path) == ([CPU], DEMO.name)


@on_both
def test_describes_ports(ort: ModuleType) -> None:
    text = "(float[?,n,3] x) => (float[?,n,3] y) { y = Neg(x) }"
    session = ort.InferenceSession(serialised(text), providers=[CPU])
    session.get_inputs()[0].shape[0] = 1
    described = "NodeArg(name='x', type='tensor(float)', shape=[None, 'n', 3])"
    assert str(session.get_inputs()[0]) == described
    assert session.get_outputs()[0].shape == [None, "n", 3]
    assert session.get_overridable_initializers() == []


@on_both
def test_obeys_options(ort: ModuleType) -> None:
    errors = importlib.import_module(f"{ort.__name__}.capi.onnxruntime_pybind11_state")
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = adder(ort, options)
    kept = session.get_session_options()
    assert kept.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert [port.shape for port in session.get_inputs()] == [[2, 3], [2, 3]]
    with pytest.raises(errors.InvalidArgument):
        session.run(None, {"a": A[:1], "b": A[:1]})

    run_options = ort.RunOptions()
    assert session.run(["sum"], {"a": A, "b": A}, run_options)[0].sum() == 30
    run_options.terminate = True
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, {"a": A, "b": A}, run_options)


def test_takes_onnxruntimes_own_options_and_warns_of_files_that_it_does_not_write() -> None:
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    with pytest.warns(match="writes no profile"):
        assert adder(smalti, options).end_profiling() == ""


def test_runs_in_the_background() -> None:
    session, answers = session_of(ADD), queue.Queue()
    for feed in ({"a": A, "b": A}, {"a": A}):
        session.run_async(["sum"], feed, lambda *answer: answers.put(answer), len(feed))
    failed, passed = sorted((answers.get(timeout=60) for _ in range(2)), key=lambda it: it[1])
    assert failed == ([], 1, 'input "b" is missing')
    assert (passed[0][0].tolist(), passed[2]) == ((2 * A).tolist(), "")


@on_both
def test_values_share_an_arrays_elements(ort: ModuleType) -> None:
    array = A.copy()
    value = ort.OrtValue.ortvalue_from_numpy(array)
    facts = value.shape(), value.data_type(), value.element_type(), value.tensor_size_in_bytes()
    assert facts == ([2, 3], "tensor(float)", onnx.TensorProto.FLOAT, 24)
    assert (value.device_name(), value.data_ptr()) == ("cpu", array.ctypes.data)
    value.update_inplace(3 * A)
    np.testing.assert_array_equal(array, 3 * A)
    with pytest.raises(RuntimeError):
        value.update_inplace(A[:1])

    session = adder(ort)
    np.testing.assert_array_equal(session.run(None, {"a": value, "b": A})[1], 2 * A)
    feed = {"a": value, "b": ort.OrtValue.from_dlpack(A.copy())}
    (total,) = session.run_with_ort_values(["sum"], feed)
    assert total.is_tensor()
    np.testing.assert_array_equal(total.numpy(), 4 * A, strict=True)


@on_both
def test_binds_arrays_addresses_and_devices(ort: ModuleType) -> None:
    session, b, total = adder(ort), A.copy(), np.zeros_like(A)
    binding = ort.IOBinding(session)
    binding.bind_cpu_input("a", 3 * A)
    binding.bind_input("b", "cpu", 0, np.float32, b.shape, b.ctypes.data)
    binding.bind_output("less")
    binding.bind_output("sum", "cpu", 0, onnx.TensorProto.FLOAT, total.shape, total.ctypes.data)
    b *= 2
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(total, 5 * A)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [A, 5 * A])

    less = binding.get_outputs()[0]
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("a", less)
    into = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    binding.bind_ortvalue_output("less", into)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(into.numpy(), -A)


def test_a_binding_gives_strings_and_sequences() -> None:
    session = session_of("""(string[n] s, seq(float[k]) q) => (string[n] t, seq(float[k]) r) {
        t = StringConcat(s, s)  r = SequenceErase(q) }""")
    binding = session.io_binding()
    binding.bind_ortvalue_input("s", smalti.OrtValue.ortvalue_from_numpy(np.array(["é"])))
    binding.bind_cpu_input("q", list(A))
    binding.bind_output("t")
    binding.bind_output("r")
    session.run_with_iobinding(binding)
    text, rest = binding.get_outputs()
    assert (text.data_type(), text.numpy().tolist()) == ("tensor(string)", ["éé"])
    assert rest.is_tensor_sequence()
    assert session.run(["r"], {"s": text, "q": rest}) == [[]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("sum", "cpu", 0, "f4", [3, 2], A.ctypes.data), r"has shape \[3,2\], and these inputs"),
        (("sum", "cpu", 0, "i4", [2, 3], A.ctypes.data), '"sum" is int32'),
        (("sum", "cpu", 0, "f4", [2, 3], 0), "cannot lie at address 0x0"),
        (("sum", "cpu", 0, "f4", [-1, 3], A.ctypes.data), "cannot lie at address"),
        (("sum", "cpu", 0, None, None, A.ctypes.data), "needs an element_type and a shape"),
        (("total",), "no output 'total'"),
    ],
)
def test_a_binding_names_what_is_wrong(arguments: tuple[Any, ...], message: str) -> None:
    session = session_of(ADD)
    binding = session.io_binding()
    binding.bind_cpu_input("a", A)
    binding.bind_cpu_input("b", A)
    with pytest.raises(smalti.InvalidInput, match=message):
        binding.bind_output(*arguments)
        session.run_with_iobinding(binding)


@on_a_gpu
@pytest.mark.parametrize("device", [GPU, "cpu"])
def test_values_stay_on_a_gpu(device: str) -> None:
    kind, _, ordinal = GPU.partition(":")
    place = kind, int(ordinal)
    session = session_of(ADD, device=device)
    a = smalti.OrtValue.ortvalue_from_numpy(A, *place)
    total = smalti.OrtValue.ortvalue_from_shape_and_type(A.shape, np.float32, *place)
    binding = session.io_binding()
    binding.bind_ortvalue_input("a", a)
    binding.bind_input("b", *place, np.float32, A.shape, a.data_ptr())
    binding.bind_output("sum", *place, np.float32, A.shape, total.data_ptr())
    binding.bind_output("less", *place)
    a.update_inplace(2 * A)
    session.run_with_iobinding(binding)
    assert [value.device_name() for value in binding.get_outputs()] == [kind, kind]
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [4 * A, 0 * A])
    np.testing.assert_array_equal(session.run(["less"], {"a": total, "b": A})[0], 3 * A)
    with pytest.raises(smalti.InvalidInput, match=r"cannot copy float32\[1,3\] to"):
        a.update_inplace(A[:1])


@pytest.mark.skipif(not GPU.startswith("cuda"), reason="there is no NVIDIA GPU")
def test_shares_pytorchs_memory_on_a_gpu() -> None:
    torch = pytest.importorskip("torch")
    session = smalti.InferenceSession(serialised(ADD), providers=[CUDA, CPU])
    assert session.get_provider_options() == {CUDA: {"device_id": "0"}}
    a = torch.from_numpy(A).cuda()
    total = torch.empty_like(a)
    binding = session.io_binding()
    binding.bind_input("a", "cuda", 0, np.float32, a.shape, a.data_ptr())
    binding.bind_ortvalue_input("b", smalti.OrtValue.from_dlpack(3 * a))
    binding.bind_output("sum", "cuda", 0, np.float32, total.shape, total.data_ptr())
    binding.bind_output("less", "cuda")
    session.run_with_iobinding(binding)
    less = binding.get_outputs()[1]
    assert torch.from_dlpack(less).data_ptr() == less.data_ptr()
    assert torch.equal(total, 4 * a) and torch.equal(torch.from_dlpack(less), -2 * a)

    session.run_into({"sum": total}, {"a": a, "b": less})
    (again,) = session.run_dlpack(["less"], {"a": a, "b": total})
    assert torch.equal(torch.from_dlpack(again), 2 * a)
