"""Real networks on the CPU: their answers against ONNX Runtime's, and how far they fuse."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from models import catalog, light, reference, zoo
from models.command import Smalti, shape_flags
from models.data_sets import StoredDataSet, data_sets_in
from models.samples import make_data_set

# Small, and needing no PyTorch.
QUICK = {
    "all-MiniLM-L6-v2",
    "light_shufflenet",
    "light_squeezenet",
    "magika",
    "rapidocr_classifier",
    "silero_vad",
    "silero_vad_16k",
    "silero_vad_sequence",
}


def fetch(name: str) -> Path:
    try:
        return zoo.fetch(name)
    except zoo.DownloadError as error:
        pytest.skip(str(error))


def on_cpu(binary: Path, model: Path, data_set: Path) -> Smalti:
    return Smalti(binary, model, StoredDataSet(data_set).input_files(), ["--device", "cpu"])


@pytest.mark.parametrize(
    "name",
    [
        name if name in QUICK else pytest.param(name, marks=pytest.mark.full)
        for name in catalog.NAMES
        if name != "kokoro"  # compared in parts, and as kokoro_steady
    ],
)
def test_matches_onnx_runtime(name: str, binary: Path) -> None:
    data_sets = data_sets_in(fetch(name))
    errors = [on_cpu(binary, x.model, x.folder).error(x.expected()) for x in data_sets]
    assert max(errors) <= catalog.tolerance(name), errors


@pytest.mark.full
def test_kokoro_speaks_for_as_long_as_under_onnx_runtime(binary: Path) -> None:
    for x in data_sets_in(fetch("kokoro")):
        # Only a wrong shape or a value that is not finite makes the error infinite.
        assert np.isfinite(on_cpu(binary, x.model, x.folder).error(x.expected()))


@pytest.mark.parametrize("name", ["shufflenet", "squeezenet"])
def test_a_light_network_tells_inputs_and_classes_apart(name: str) -> None:
    model = light.refilled(name)
    onnx.checker.check_model(model, full_check=True)
    session = reference.open_session(model.SerializeToString())
    (first,), (second,) = (
        reference.run(session, make_data_set(model.graph, {}, seed=seed)).values()
        for seed in (0, 1)
    )
    assert reference.relative_l2(first, second) > 10 * catalog.tolerance(f"light_{name}")
    assert first.std() > 0.5 * np.abs(first).mean()


def check_new_lengths(binary: Path, model: Path) -> None:
    command = [binary.with_name("smalti_new_lengths"), model]
    # glibc counts the freed blocks in its per-thread caches as in use, and they vary by 100 kB.
    uncached = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    figures = json.loads(subprocess.check_output(command, env=uncached))
    assert 1 <= figures["rounds"] <= 8
    # Less than 100 more plans would take.
    assert figures["final_bytes"] - figures["halfway_bytes"] < 32 * 1024


def test_200_lengths_need_few_compilations_and_no_more_memory(binary: Path, tmp_path: Path) -> None:
    (tmp_path / "text.onnxtxt").write_text("""
        <ir_version: 10, opset_import: ["" : 17]>
        text (int64[batch, length] ids) => (float[batch, length, 4] y)
            <float[2, 4] words = {1, 2, 3, 4, 8, 7, 6, 5}, float[4] scale = {1, 2, 1, 2}> {
            x = Gather(words, ids)
            keys = Transpose <perm = [0, 2, 1]> (x)
            scores = MatMul(x, keys)
            weights = Softmax(scores)
            mixed = MatMul(weights, x)
            y = LayerNormalization(mixed, scale)
        }""")
    check_new_lengths(binary, tmp_path / "text.onnxtxt")


@pytest.mark.full
def test_200_lengths_through_minilm(binary: Path) -> None:
    check_new_lengths(binary, fetch("all-MiniLM-L6-v2") / "model.onnx")


@pytest.mark.full
@pytest.mark.parametrize("architecture", catalog.ARCHITECTURES)
def test_random_weights_leave_a_signal_to_check(architecture: str) -> None:
    folder = fetch(architecture + catalog.RANDOM_SUFFIX)
    output = numpy_helper.to_array(onnx.load_tensor(folder / "test_data_set_1/output_0.pb"))
    assert 0.1 < output.std() < 10
    assert reference.relative_l2(output[1], output[0]) > 0.1


@pytest.mark.full
def test_resnet50_is_at_most_60_kernels(binary: Path) -> None:
    folder = fetch("resnet50-random")
    smalti = on_cpu(binary, folder / "model.onnx", folder / "test_data_set_0")
    assert smalti.bench()["kernels"] <= 60


@pytest.mark.full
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


GPU_TARGETS = {
    "nvidia": "sm_70,sm_75,sm_80,sm_86,sm_87,sm_89,sm_90a,sm_100,sm_120",
    "amd": "gfx90a,gfx942,gfx950,gfx1100,gfx1151,gfx1201",
}


@pytest.mark.full
@pytest.mark.parametrize("vendor", GPU_TARGETS)
@pytest.mark.parametrize("name", ["resnet50", "bert", "vit_b16"])
def test_builds_for_every_gpu(name: str, vendor: str, binary: Path, tmp_path: Path) -> None:
    folder = fetch(name + catalog.RANDOM_SUFFIX)
    inputs = StoredDataSet(folder / "test_data_set_0").input_files()
    flags = ["--precision", "fp16", "--target", GPU_TARGETS[vendor], *shape_flags(inputs)]
    engine = tmp_path / "model.smalti"
    Smalti(binary, folder / "model.onnx", {}, flags).call("build", "--compact", "-o", str(engine))
    engine.unlink()


@pytest.mark.full
def test_int8_minilm_keeps_its_embeddings_of_other_sentences(binary: Path) -> None:
    from models import embedding_accuracy  # needs a tokenizer

    fetch("all-MiniLM-L6-v2")
    assert min(embedding_accuracy.measure("int8", binary).in_smalti) >= 0.99


@pytest.mark.full
def test_flan_t5_needs_its_wide_nodes_in_fp16(binary: Path) -> None:
    environment = os.environ | {"SMALTI_FLAN_T5": str(fetch("flan_t5_encoder") / "model.onnx")}
    command = [binary.with_name("fusion_tests"), "--gtest_filter=Overflow.FlanT5"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert "[       OK ] Overflow.FlanT5" in done.stdout, done.stdout
