"""No draw of the sweep, at a GPU's sizes, has a kernel that find_cliffs objects to.

SMALTI_RANDOM_SEEDS=FIRST-END takes other draws.
"""

import os
import subprocess

import numpy as np
import onnx
import pytest

from models.command import DEFAULT_BINARY
from models.sweep import seeds
from models.sweep.draw import Draw, Operand, weights

SEEDS = range(*map(int, os.environ.get("SMALTI_RANDOM_SEEDS", "0-300").split("-")))


def cliffs_of(draw, folder):
    def filled(operands):
        return {
            name: np.broadcast_to(np.int64(0) if it.below else np.float16(0.5), it.shape)
            for name, it in operands.items()
        }

    learned = {name: np.array(it) for name, it in filled(draw.weights).items()}
    for values in learned.values():
        values.flat[0] = 1  # or it would be folded to one number
    onnx.save(draw.model(filled(draw.inputs), learned), folder / "model.onnx")
    sizes = [f"n{i}={size}" for i, size in enumerate(next(iter(draw.inputs.values())).shape)]
    command = [DEFAULT_BINARY.with_name("find_cliffs"), folder / "model.onnx", *sizes]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("seed", SEEDS)
def test_draw_has_no_cliff(seed, tmp_path):
    draw = seeds.draw(seed, seeds.GPU)
    assert not cliffs_of(draw, tmp_path), f"{seeds.family_of(seed)}: {draw.label}"


def test_a_column_of_a_matrix_wastes_its_sectors(tmp_path):
    cut = {"from": [0], "to": [1], "axis": [1]}
    draw = Draw("", "y = Slice(x, from, to, axis)", {"x": Operand((1 << 20, 64))}, None, {}, cut)
    assert "of each sector" in cliffs_of(draw, tmp_path)


def test_float64_has_no_fast_path(tmp_path):
    nodes = "a = Cast<to = 11>(x) b = Cast<to = 11>(w) y = MatMul(a, b)"
    draw = Draw("", nodes, {"x": Operand((4096, 1024))}, None, {"w": weights(1024, 1024, summed=1)})
    assert "without the tensor cores" in cliffs_of(draw, tmp_path)
