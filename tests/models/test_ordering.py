"""Recurrent layers and selections against ONNX Runtime.

The reference interpreter runs the same Routine as the kernels do, so it cannot vouch for these.
"""

import argparse
import subprocess
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from models import reference
from models.benchmark.operators import Operator, normal, prepare, random, scatter_nd, suppression

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op: str, units: int, **attributes: object) -> Operator:
    """With every optional input, and sequences that are whole, cut short and empty."""
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    rows = GATES[op] * units
    inputs = {
        "x": normal(5, 3, 6),
        "w": normal(directions, rows, 6, scale=0.5),
        "r": normal(directions, rows, units, scale=units**-0.5),
        "b": normal(directions, 2 * rows),
        "lengths": np.array([5, 2, 0], np.int32),
        "h": normal(directions, 3, units),
    }
    if op == "LSTM":
        inputs |= {"c": normal(directions, 3, units), "p": normal(directions, 3 * units)}
    outputs = ("y", "last_h", "last_c")[: 3 if op == "LSTM" else 2]
    return Operator(op, op, inputs, {}, attributes | {"hidden_size": units}, outputs)


def recurrent_layers() -> list[Operator]:
    both = {"direction": "bidirectional"}
    names = ["HardSigmoid", "Softsign", "LeakyRelu", "Sigmoid", "ScaledTanh", "Elu"]
    parameters = {"activation_alpha": [0.3, 0.1, 0.8, 1.1], "activation_beta": [0.4, 0.7]}
    return [
        layer("RNN", 5, **both, activations=["Relu", "Tanh"], clip=0.7),
        layer("GRU", 19, direction="reverse"),
        layer("GRU", 8, **both, linear_before_reset=1, clip=0.9),
        layer("LSTM", 21, **both, clip=0.8),
        layer("LSTM", 3, input_forget=1),
        layer("LSTM", 4, **both, activations=names, **parameters),
    ]


def selections() -> list[Operator]:
    centred = suppression(150, 3, 150, least=-0.5)
    centred.attributes["center_point_box"] = 1
    centred.inputs["scores"] = centred.inputs["scores"].round(1)
    results = ("y", "firsts", "inverse", "counts")
    return [
        suppression(700, 2, 70),
        centred,
        Operator("n", "NonZero", {"x": random.integers(0, 2, (7, 1, 50))}),
        Operator("u", "Unique", {"x": random.integers(-9, 9, 200) << 31}, {}, {}, results),
        Operator(
            "u", "Unique", {"x": normal(2, 90).round() + 0}, {}, {"axis": 1, "sorted": 0}, results
        ),
    ]


def test_they_match_onnx_runtime(binary: Path, tmp_path: Path) -> None:
    operators = recurrent_layers() + selections()
    for number, operator in enumerate(operators):
        data = tmp_path / f"cases/{number}_{operator.op}/test_data_set_0"
        data.mkdir(parents=True)
        onnx.save(operator.model(), data.parent / "model.onnx")
        outputs = reference.run(reference.open_session(data.parent / "model.onnx"), operator.inputs)
        for kind, tensors in (("input", operator.inputs), ("output", outputs)):
            for position, (name, value) in enumerate(tensors.items()):
                onnx.save_tensor(
                    numpy_helper.from_array(value, name), data / f"{kind}_{position}.pb"
                )
    command = [str(binary), "verify", str(tmp_path / "cases"), "--device", "cpu", "--atol", "1e-5"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert f"{len(operators)} passed, 0 failed" in done.stdout, done.stdout + done.stderr


def test_a_scatter_out_of_range_fails_the_run(binary: Path, tmp_path: Path) -> None:
    operator = scatter_nd(10, 4, 3, "add")
    operator.inputs["i"][2] = 10
    options = argparse.Namespace(smalti=binary, device="cpu")
    assert "out of range" in prepare(operator, tmp_path / "case", options)[1]
