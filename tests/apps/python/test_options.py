"""An option that can change a result is obeyed or refused, on ONNX Runtime's classes and ours."""

import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest

import smalti
from tests.apps.python.small_models import ADD, ROOT, A, serialised

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
SHIFT = "(float[2] x) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }"
WEIGHTS = np.array([5, 6], np.float32)
either_class = pytest.mark.parametrize("ort", [smalti, onnxruntime], ids=lambda ort: ort.__name__)
# The module that runs the model, and the one whose options it is given.
each_pair = pytest.mark.parametrize(
    ("engine", "ort"),
    [(smalti, smalti), (smalti, onnxruntime), (onnxruntime, onnxruntime)],
    ids=lambda ort: ort.__name__,
)


def external(location: str = "w.bin") -> bytes:
    model = onnx.load_from_string(serialised(SHIFT))
    weights = model.graph.initializer[0]
    weights.ClearField("float_data")
    weights.data_location = onnx.TensorProto.EXTERNAL
    weights.external_data.add(key="location", value=location)
    return model.SerializeToString()


def shift_of(engine: ModuleType, model: bytes | Path, options: object) -> list[float]:
    session = engine.InferenceSession(model, options, providers=[CPU])
    return session.run(None, {"x": np.zeros(2, np.float32)})[0].tolist()


def with_weights(ort: ModuleType, name: str = "w", array: np.ndarray = WEIGHTS) -> Any:  # noqa: ANN401
    options = ort.SessionOptions()
    options.add_initializer(name, ort.OrtValue.ortvalue_from_numpy(array))
    return options


@each_pair
def test_runs_an_added_initializer(engine: ModuleType, ort: ModuleType) -> None:
    assert shift_of(engine, serialised(SHIFT), with_weights(ort)) == [5, 6]
    assert shift_of(engine, serialised(SHIFT), ort.SessionOptions()) == [1, 2]


@pytest.mark.parametrize(
    "body",
    [
        "{ w = Constant <value = float[2] {1, 2}> ()  y = Add(x, w) }",
        """<bool yes = {1}> { y = If(yes) <
            then_branch = t () => (float[2] z) <float[2] w = {1, 2}> { z = Add(x, w) },
            else_branch = e () => (float[2] z) { z = Neg(x) }> }""",
    ],
)
def test_replaces_constants_and_the_initializers_of_subgraphs(body: str, tmp_path: Path) -> None:
    text = tmp_path / "model.onnxtxt"
    text.write_text(
        f'<ir_version: 9, opset_import: ["" : 20]> m (float[2] x) => (float[2] y) {body}'
    )
    assert shift_of(smalti, text, with_weights(smalti)) == [5, 6]


def test_copies_the_weights_before_it_compiles() -> None:
    weights = np.arange(1 << 15, dtype=np.float32)
    model = onnx.load_from_string(serialised("(float[n,1] x) => (float[n,k] y) { y = Add(x, w) }"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(0 * weights, "w"))
    options = with_weights(smalti, array=weights)
    session = smalti.InferenceSession(model.SerializeToString(), options, device="cpu")
    weights[:] = -1
    np.testing.assert_array_equal(session.run(None, {"x": [[0.0]]})[0][0], np.arange(1 << 15))


@each_pair
def test_runs_external_initializers_that_have_no_file(
    engine: ModuleType, ort: ModuleType, tmp_path: Path
) -> None:
    (tmp_path / "model.onnx").write_bytes(external())
    by_name, by_file = ort.SessionOptions(), ort.SessionOptions()
    by_name.add_external_initializers(["w"], [ort.OrtValue.ortvalue_from_numpy(WEIGHTS)])
    file = WEIGHTS.tobytes()
    by_file.add_external_initializers_from_files_in_memory(["./w.bin"], [file], [len(file)])
    for model in (external(), tmp_path / "model.onnx"):
        assert shift_of(engine, model, by_name) == shift_of(engine, model, by_file) == [5, 6]


@each_pair
def test_takes_external_data_from_the_given_folder(
    engine: ModuleType, ort: ModuleType, tmp_path: Path
) -> None:
    (tmp_path / "model.onnx").write_bytes(external())
    (tmp_path / "other").mkdir()
    WEIGHTS.tofile(tmp_path / "other/w.bin")
    (2 * WEIGHTS).tofile(tmp_path / "w.bin")
    options = ort.SessionOptions()
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(tmp_path / "other"))
    for model in (external(), tmp_path / "model.onnx"):
        assert shift_of(engine, model, options) == [5, 6]
    with pytest.raises(smalti.InvalidInput, match="inside the model's folder"):
        shift_of(smalti, external("../w.bin"), options)


def test_warns_of_a_shared_initializer_that_the_model_lacks(
    tmp_path: Path, capfd: pytest.CaptureFixture[str]
) -> None:
    (tmp_path / "model.onnx").write_bytes(external())
    WEIGHTS.tofile(tmp_path / "w.bin")
    assert shift_of(smalti, tmp_path / "model.onnx", with_weights(smalti, "other")) == [5, 6]
    assert 'lacks 1 of the given initializers, such as "other"' in capfd.readouterr().err


def test_names_weights_that_do_not_fit() -> None:
    model, options = serialised(SHIFT), smalti.SessionOptions()
    with pytest.raises(smalti.InvalidInput, match=r'"w": it is float32\[2\], and float32\[1\]'):
        shift_of(smalti, model, with_weights(smalti, array=WEIGHTS[:1]))
    with pytest.raises(smalti.InvalidInput, match=r"and int32\[2\] is given"):
        shift_of(smalti, model, with_weights(smalti, array=WEIGHTS.astype("i4")))
    with pytest.raises(smalti.InvalidInput, match="truncated"):
        shift_of(smalti, model[:-9], with_weights(smalti))
    with pytest.raises(smalti.Unsupported, match="a saved engine's weights"):
        shift_of(smalti, ROOT / "tests/apps/format-1.smalti", with_weights(smalti))
    with pytest.raises(smalti.InvalidInput, match="do not have the lengths"):
        options.add_external_initializers_from_files_in_memory(["w.bin"], [b"1234"], [8])
    options.add_external_initializers(["v"], [smalti.OrtValue.ortvalue_from_numpy(WEIGHTS)])
    with pytest.raises(smalti.InvalidInput, match='no initializer "v"'):
        shift_of(smalti, model, options)


@each_pair
def test_pins_dimensions(engine: ModuleType, ort: ModuleType) -> None:
    model = onnx.load_from_string(serialised("(float[n,k] x) => (float[n,k] y) { y = Neg(x) }"))
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_denotation("data_batch", 2)
    options.add_free_dimension_override_by_name("k", 3)
    session = engine.InferenceSession(model.SerializeToString(), options, providers=[CPU])
    assert session.get_inputs()[0].shape == [2, 3]
    np.testing.assert_array_equal(session.run(None, {"x": A})[0], -A)


@either_class
@pytest.mark.parametrize(
    ("key", "refused", "accepted"),
    [
        ("session.set_denormal_as_zero", "1", "0"),
        ("optimization.enable_gelu_approximation", "1", "0"),
        ("session.gqa_value_layout", "BNHS", "BNSH"),
    ],
)
def test_refuses_entries_that_change_results(
    ort: ModuleType, key: str, refused: str, accepted: str
) -> None:
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry(key, refused)
    with pytest.raises(smalti.Unsupported, match=f"{key}={refused}"):
        shift_of(smalti, serialised(SHIFT), options)
    options.add_session_config_entry(key, accepted)
    assert shift_of(smalti, serialised(SHIFT), options) == [1, 2]


@either_class
def test_cancels_loading_and_refuses_a_delegate(ort: ModuleType) -> None:
    options = ort.SessionOptions()
    options.set_load_cancellation_flag(True)
    with pytest.raises(smalti.Error, match="cancel loading"):
        shift_of(smalti, serialised(SHIFT), options)
    with pytest.raises(smalti.Unsupported, match="set_provider_selection_policy_delegate"):
        options.set_provider_selection_policy_delegate(lambda devices, *_: devices)
        shift_of(smalti, serialised(SHIFT), options)


def test_refuses_a_library_of_operators() -> None:
    with pytest.raises(smalti.Unsupported, match="register_custom_ops_library"):
        smalti.SessionOptions().register_custom_ops_library("operators.so")


def test_refuses_a_lora_adapter(tmp_path: Path) -> None:
    file, adapter = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter()
    file.set_parameters({"w": onnxruntime.OrtValue.ortvalue_from_numpy(WEIGHTS)})
    file.export_adapter(str(tmp_path / "lora"))
    adapter.Load(str(tmp_path / "lora"))
    options = onnxruntime.RunOptions()
    options.add_active_adapter(adapter)
    session = smalti.InferenceSession(serialised(SHIFT), device="cpu")
    with pytest.raises(smalti.Unsupported, match="add_active_adapter"):
        session.run(None, {"x": WEIGHTS}, options)


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_has_every_member_of_onnxruntimes_options(name: str) -> None:
    theirs = {member for member in dir(getattr(onnxruntime, name)) if not member.startswith("_")}
    assert theirs <= set(dir(getattr(smalti, name)))


@pytest.mark.parametrize(
    ("start", "printed"),
    [
        ("import smalti, onnxruntime as ort; options = ort.SessionOptions()", "[5. 6.]"),
        ("import onnxruntime as ort, smalti; options = ort.SessionOptions()", "[5. 6.]"),
        ("import onnxruntime as ort; options = ort.SessionOptions()", "after `import smalti`"),
    ],
)
def test_reads_or_refuses_onnxruntimes_options_in_any_order(start: str, printed: str) -> None:
    program = f"""{start}
import numpy as np
weights = np.array([5, 6], "f4")
options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(weights))
import smalti
try:
    session = smalti.InferenceSession({serialised(SHIFT)!r}, options, device="cpu")
    print(session.run(None, {{"x": 0 * weights}})[0])
except smalti.Unsupported as error:
    print(error)
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "build/python")}
    assert (
        printed
        in subprocess.check_output([sys.executable, "-c", program], env=environment).decode()
    )


class FakeGpu:
    """Stands for cuda:0: it loads each model on the CPU, and notes what is asked of the GPU."""

    def __init__(self, patch: pytest.MonkeyPatch) -> None:
        self.events: list[object] = []
        model, load = smalti._native.Model, smalti._native.Model.load
        device, cpu = smalti._native.Device, smalti._native.Device.open("cpu")

        def load_on_cpu(source: object, device: str, precision: str, *rest: object) -> object:
            self.precision = precision or None
            return load(source, "cpu", "", *rest)

        patch.setattr(smalti._providers, "open_device", smalti._values.open_device.__wrapped__)
        patch.setattr(model, "load", load_on_cpu)
        patch.setattr(device, "open", lambda _: cpu)
        patch.setattr(device, "synchronize", lambda _: self.events.append("device"))
        patch.setattr(device, "wait_for_stream", lambda _, stream: self.events.append(stream))


@pytest.fixture
def gpu(monkeypatch: pytest.MonkeyPatch) -> FakeGpu:
    return FakeGpu(monkeypatch)


@pytest.mark.parametrize(
    ("settings", "precision"),
    [
        ({"trt_fp16_enable": False, "cudnn_conv_algo_search": "DEFAULT"}, None),
        ({"trt_fp16_enable": True, "use_tf32": 1}, "fp16"),
        ({"trt_bf16_enable": "1"}, "bf16"),
        ({"use_tf32": 1}, "tf32"),
        ({"use_tf32": 0}, "fp32"),
    ],
)
def test_takes_a_providers_precision(gpu: FakeGpu, settings: dict, precision: str | None) -> None:
    smalti.InferenceSession(serialised(ADD), providers=[(TENSORRT, settings)])
    assert gpu.precision == precision
    smalti.InferenceSession(serialised(ADD), providers=[(TENSORRT, settings)], precision="fp32")
    assert gpu.precision == "fp32"


def test_refuses_a_providers_option(gpu: FakeGpu) -> None:
    calibrated = TENSORRT, {"trt_int8_enable": True, "trt_int8_calibration_table_name": "table"}
    with pytest.raises(smalti.Unsupported, match="trt_int8_calibration_table_name"):
        smalti.InferenceSession(serialised(ADD), providers=[calibrated, CPU])
    with pytest.raises(smalti.InvalidInput, match="user_compute_stream is '0x10'"):
        smalti.InferenceSession(
            serialised(ADD), providers=[(CUDA, {"user_compute_stream": "0x10"})]
        )


def test_every_kind_of_run_waits_for_the_users_stream(gpu: FakeGpu) -> None:
    settings, feed = {"user_compute_stream": "4096"}, {"a": A, "b": A}
    added, entered = smalti.SessionOptions(), smalti.SessionOptions()
    added.add_provider(CUDA, settings)
    entered.add_session_config_entry("ep.cuda.user_compute_stream", "4096")
    for arguments in (
        {"providers": [(CUDA, settings)]},
        {"providers": [CUDA], "provider_options": [settings], "device": "cuda"},
        {"providers": [CUDA], "sess_options": entered},
        {"sess_options": added},
    ):
        gpu.events.clear()
        session = smalti.InferenceSession(serialised(ADD), **arguments)
        session.run(None, feed)
        session.run_dlpack(None, feed)
        session.run_into({"sum": A.copy()}, feed)
        binding = session.io_binding()
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("sum")
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        assert gpu.events == [4096, 4096, 4096, "device", 4096, "device"]


@pytest.mark.parametrize(("provider", "less"), [(CUDA, -A), (CPU, 0 * A)])
def test_a_gpu_provider_copies_a_host_input_as_it_is_bound(
    gpu: FakeGpu, provider: str, less: np.ndarray
) -> None:
    session, staging = smalti.InferenceSession(serialised(ADD), providers=[provider]), A.copy()
    binding = session.io_binding()
    binding.bind_cpu_input("a", staging)
    staging *= 2
    binding.bind_ortvalue_input("b", smalti.OrtValue.ortvalue_from_numpy(staging))
    binding.bind_output("less")
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], less)
