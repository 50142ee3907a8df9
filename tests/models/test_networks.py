"""Real networks on the CPU: their answers against ONNX Runtime's, and how far they fuse."""

from pathlib import Path

import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx import numpy_helper

from models import catalog, reference, zoo
from models.command import Smalti

pytestmark = pytest.mark.full


def fetch(name: str) -> Path:
    if name in catalog.PUBLISHED and not (catalog.MODELS / name).exists():
        repository = catalog.PUBLISHED[name].repository
        try:
            hf_hub_download(repository, "config.json")
        except OSError as error:
            pytest.skip(f"{repository} cannot be downloaded: {error}")
    return zoo.fetch(name)


def on_cpu(binary: Path, model: Path, data_set: Path) -> Smalti:
    inputs = {onnx.load_tensor(file).name: file for file in data_set.glob("input_*.pb")}
    return Smalti(binary, model, inputs, ["--device", "cpu"])


@pytest.mark.parametrize("name", catalog.NAMES)
def test_matches_onnx_runtime(name: str, binary: Path) -> None:
    folder = fetch(name)
    errors = []
    for data_set in sorted(folder.glob("test_data_set_*")):
        tensors = map(onnx.load_tensor, data_set.glob("output_*.pb"))
        expected = {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}
        errors.append(on_cpu(binary, folder / "model.onnx", data_set).error(expected))
    assert max(errors) <= 1e-4, errors


@pytest.mark.parametrize("architecture", catalog.ARCHITECTURES)
def test_random_weights_leave_a_signal_to_check(architecture: str) -> None:
    folder = fetch(architecture + catalog.RANDOM_SUFFIX)
    output = numpy_helper.to_array(onnx.load_tensor(folder / "test_data_set_1/output_0.pb"))
    assert 0.1 < output.std() < 10
    assert reference.relative_l2(output[1], output[0]) > 0.1


def test_resnet50_is_at_most_60_kernels(binary: Path) -> None:
    folder = fetch("resnet50-random")
    smalti = on_cpu(binary, folder / "model.onnx", folder / "test_data_set_0")
    assert smalti.bench()["kernels"] <= 60


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_a_bert_layer_is_at_most_7_kernels(exporter: str, binary: Path, tmp_path: Path) -> None:
    folder = fetch(f"bert2_{exporter}-random")
    model = onnx.load(folder / "model.onnx")
    # One norm ends the embeddings and each layer has two, so the third ends the first layer.
    norms = [i for i, node in enumerate(model.graph.node) if node.op_type == "LayerNormalization"]
    del model.graph.node[norms[2] + 1 :]
    model.graph.output[0].name = model.graph.node[-1].output[0]
    onnx.save(model, tmp_path / "one_layer.onnx")

    two_layers, one_layer = (
        on_cpu(binary, path, folder / "test_data_set_1").bench()["kernels"]
        for path in (folder / "model.onnx", tmp_path / "one_layer.onnx")
    )
    assert 0 < two_layers - one_layer <= 7
