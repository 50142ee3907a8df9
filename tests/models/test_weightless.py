import copy

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from models import calibration, reference, weightless
from models.samples import make_inputs


def arrays(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def test_a_refilled_graph_is_valid_and_scaled_like_its_source(
    convolutions: onnx.ModelProto,
) -> None:
    before, size = arrays(convolutions), convolutions.ByteSize()
    weightless.strip(convolutions)
    assert convolutions.ByteSize() < size / 20
    weightless.refill(convolutions)
    onnx.checker.check_model(convolutions, full_check=True)
    after = arrays(convolutions)
    assert after["w0"].std() == pytest.approx(before["w0"].std(), rel=0.05)
    assert abs(np.corrcoef(after["w0"].ravel(), after["w1"].ravel())[0, 1]) < 0.1


def test_refilling_gives_the_same_weights_every_time(convolutions: onnx.ModelProto) -> None:
    weightless.strip(convolutions)
    other = copy.deepcopy(convolutions)
    weightless.refill(convolutions)
    weightless.refill(other)
    assert convolutions == other


def test_masks_indices_and_vectors_keep_their_data() -> None:
    kept = {
        "mask": np.triu(np.full((49, 49), -100, np.float32)),
        "indices": np.arange(2401).reshape(49, 49),
        "bias": np.linspace(0, 1, 768, dtype=np.float32).reshape(1, 768, 1),
    }
    model = onnx.ModelProto()
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in kept.items())
    weightless.strip(model)
    weightless.refill(model)
    np.testing.assert_equal(arrays(model), kept)


def test_calibration_restores_a_fading_signal(convolutions: onnx.ModelProto) -> None:
    def output(graph: onnx.ModelProto) -> np.ndarray:
        model = copy.deepcopy(graph)
        weightless.refill(model)
        session = reference.open_session(model.SerializeToString())
        return reference.run(session, make_inputs(model.graph, 2))["output"]

    weightless.strip(convolutions)
    assert output(convolutions).max() < 0.01
    calibration.calibrate(convolutions)
    calibrated = output(convolutions)
    assert 0.1 < calibrated.max() < 3
    assert reference.relative_l2(calibrated[0], calibrated[1]) > 0.1
