import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from models import weightless
from models.command import DEFAULT_BINARY


@pytest.fixture
def binary(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """The command line under test, with an empty kernel cache."""
    monkeypatch.setenv("SMALTI_CACHE_DIR", str(tmp_path / "kernels"))
    return Path(os.environ.get("SMALTI_BINARY", DEFAULT_BINARY))


@pytest.fixture
def convolutions() -> onnx.ModelProto:
    """Eight layers, each of whose weights would halve its input, and then a pooling."""
    layers = "".join(
        f"c{i} = Conv <pads = [1, 1, 1, 1]> (x{i}, w{i}, b{i})  x{i + 1} = Relu(c{i})\n"
        for i in range(8)
    )
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 17]>
        net (float[batch, 16, 12, 12] x0) => (float[batch, 16, 1, 1] output) {{
            {layers}
            output = GlobalAveragePool(x8)
        }}""")
    random = np.random.default_rng(0)
    for i in range(8):
        weight = random.normal(0, 0.5 / 12, (16, 16, 3, 3)).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weight, f"w{i}"))
        model.graph.initializer.append(numpy_helper.from_array(np.zeros(16, np.float32), f"b{i}"))
    return model


@pytest.fixture
def graphs(convolutions: onnx.ModelProto, tmp_path: Path) -> Path:
    """A folder of weightless graphs in which `convolutions` stands for the U-Net."""
    weightless.strip(convolutions)
    (tmp_path / "graphs").mkdir()
    onnx.save(convolutions, tmp_path / "graphs/unet.onnx")
    return tmp_path / "graphs"
