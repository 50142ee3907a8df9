"""GroupedMatMul, and the rest of its opset, against NumPy."""

import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import smalti
from models.command import DEFAULT_BINARY
from tests.conformance.node_tests import write_data_set
from tests.conformance.test_contrib import RANDOM, verify

GROUPS, DEPTH, COLUMNS = 5, 72, 40


def small(*shape: int, dtype: str = "f") -> np.ndarray:
    """Integers, whose products add up exactly in any order and in any of the types."""
    return RANDOM.integers(-3, 4, shape).astype(dtype)


def inputs_of(indices: np.ndarray, dtype: str = "f") -> dict[str, np.ndarray]:
    return {
        "x": small(len(indices), DEPTH, dtype=dtype),
        "w": small(GROUPS, DEPTH, COLUMNS, dtype=dtype),
        "indices": indices,
        "bias": small(GROUPS, COLUMNS, dtype=dtype),
    }


def expected_of(given: dict[str, np.ndarray]) -> np.ndarray:
    y = np.einsum("mk,mskn->msn", given["x"], given["w"][given["indices"]])
    return y + given["bias"][given["indices"]] if "bias" in given else y


def model_of(
    given: dict[str, np.ndarray], fed: tuple[str, ...] = ("x", "indices"), **attributes: int
) -> onnx.ModelProto:
    def port(name: str, array: np.ndarray, shape: tuple | None) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), shape
        )

    graph = helper.make_graph(
        [helper.make_node("GroupedMatMul", list(given), ["y"], **attributes)],
        "grouped",
        [port(name, given[name], given[name].shape) for name in fed],
        [port("y", given["x"], None)],
        [numpy_helper.from_array(it, name) for name, it in given.items() if name not in fed],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 29)])


def picks(rows: int, slots: int = 2) -> np.ndarray:
    return RANDOM.integers(0, GROUPS, (rows, slots))


def write_case(
    folder: Path, given: dict, fed: tuple[str, ...] = ("x", "indices"), transposed: bool = False
) -> None:
    expected = expected_of(given)
    if transposed:
        given = given | {"w": given["w"].transpose(0, 2, 1).copy()}
    model = model_of(given, fed, transB=int(transposed))
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    write_data_set(folder / "test_data_set_0", model.graph, [given[it] for it in fed], [expected])


@pytest.fixture(scope="module")
def folders(tmp_path_factory: pytest.TempPathFactory) -> Path:
    root = tmp_path_factory.mktemp("grouped")
    for rows in 3, 50:
        for dtype in "fe":
            for transposed in False, True:
                given = inputs_of(picks(rows), dtype)
                write_case(root / f"{rows}_{dtype}_{transposed}", given, transposed=transposed)
    unbiased = inputs_of(picks(50, 1).astype(np.int32), "d")
    del unbiased["bias"]
    write_case(root / "unbiased", unbiased)
    write_case(root / "all_fed", inputs_of(picks(50), "e"), ("x", "w", "indices", "bias"))
    write_case(root / "constant_picks", inputs_of(picks(50), "e"), ("x",))
    write_case(root / "one_group", inputs_of(np.full((70, 2), 3), "e"))
    # Each group has one row more than whole tiles do, which takes the most tiles.
    write_case(root / "most_padding", inputs_of(np.arange(GROUPS * 65)[:, None] % GROUPS, "e"))
    write_case(root / "long_tiles", inputs_of(picks(700), "e"), transposed=True)
    write_case(root / "no_rows", inputs_of(picks(0)))
    write_case(root / "no_slots", inputs_of(picks(3, 0)))
    return root


@pytest.mark.parametrize("gpu", ["", "sm_90a", "sm_80", "gfx942"])
def test_it_agrees_with_numpy(folders: Path, gpu: str, tmp_path: Path) -> None:
    verify(folders, tmp_path, emulated=gpu)


def test_every_schedule_in_16_bits_agrees(folders: Path, tmp_path: Path) -> None:
    log = tmp_path / "log"
    for case in "50_e_True", "50_f_False":
        verify(folders / case, tmp_path, "sm_90a", "--precision=fp16", f"--tune-log={log}")
        assert len(re.findall(r"matmul_\w+ blocks=", log.read_text())) > 2
        assert not re.search("MISMATCH|FAILED", log.read_text())


def test_weights_beyond_float16_are_not_rounded_to_it(tmp_path: Path) -> None:
    given = inputs_of(picks(50))
    given["w"] *= 2**17
    given["x"] /= 2**14
    write_case(tmp_path / "huge", given)
    verify(tmp_path / "huge", tmp_path, "sm_90a", "--precision=fp16")


def inspect(model: Path, *flags: str) -> str:
    return subprocess.check_output([DEFAULT_BINARY, "inspect", *flags, model], text=True)


@pytest.mark.parametrize("target", ["x86-64-v3", "sm_90a"])
def test_only_many_rows_are_a_gemm(folders: Path, target: str) -> None:
    for rows, count in (3, 0), (50, 1):
        plan = inspect(folders / f"{rows}_e_True/model.onnx", "--plan", f"--target={target}")
        assert plan.count("Contract") - plan.partition("Not fused")[2].count("Contract") == count


@pytest.mark.parametrize("transposed", [False, True])
def test_tma_fetches_the_chosen_weights(folders: Path, transposed: bool) -> None:
    code = inspect(folders / f"50_e_{transposed}/model.onnx", "--emit=tile", "--target=sm_90a")
    assert len(re.findall(r"pipeline \d.*, box ", code)) == 2


@pytest.mark.parametrize("rows", [2, 50])
def test_dequantised_weights_stay_bytes(rows: int, tmp_path: Path) -> None:
    given = inputs_of(picks(rows))
    codes, scales = small(GROUPS, COLUMNS, DEPTH, dtype="b"), small(GROUPS, COLUMNS, 3)
    given["w"] = (codes * scales.repeat(32, 2)[..., :DEPTH]).transpose(0, 2, 1)
    model = model_of(given, transB=1)
    del model.graph.initializer[0]
    model.graph.initializer.extend(map(numpy_helper.from_array, (codes, scales), ("q", "s")))
    node = helper.make_node("DequantizeLinear", ["q", "s"], ["w"], axis=2, block_size=32)
    model.graph.node.insert(0, node)
    (actual,) = session_of(model).run(None, {it: given[it] for it in ("x", "indices")})
    np.testing.assert_array_equal(actual, expected_of(given))
    onnx.save(model, tmp_path / "model.onnx")
    (held,) = re.findall(r"weights (\S+) kB", inspect(tmp_path / "model.onnx", "--plan"))
    assert float(held) * 1e3 < 1.5 * codes.nbytes


def session_of(model: onnx.ModelProto) -> smalti.InferenceSession:
    return smalti.InferenceSession(model.SerializeToString(), device="cpu")


def test_any_number_of_rows_reads_only_the_chosen_groups() -> None:
    given = inputs_of(picks(1))
    given["w"][[0, -1]] = np.nan
    model = model_of(given)
    for port in model.graph.input:
        port.type.tensor_type.shape.dim[0].dim_param = "rows"
    session = session_of(model)
    for rows in 1, 9, 17, 300, 257, 0, 2:
        feed = {"x": small(rows, DEPTH), "indices": RANDOM.integers(1, GROUPS - 1, (rows, 2))}
        np.testing.assert_array_equal(session.run(None, feed)[0], expected_of(given | feed))


@pytest.mark.parametrize("rows", [2, 50])
@pytest.mark.parametrize("index", [-1, GROUPS])
def test_an_index_out_of_range_fails_the_run(rows: int, index: int) -> None:
    given = inputs_of(picks(rows))
    del given["bias"]
    given["indices"][1, 1] = index
    with pytest.raises(smalti.Error, match="out of range"):
        session_of(model_of(given)).run(None, {it: given[it] for it in ("x", "indices")})


@pytest.mark.parametrize(
    ("message", "change"),
    {
        "input has shape": {"x": small(3, DEPTH + 1)},
        "bias has shape": {"bias": small(COLUMNS)},
        "weights": {"w": small(DEPTH, COLUMNS)},
        "group_indices cannot be": {"indices": small(3, 2)},
    }.items(),
)
def test_a_misfit_is_invalid(message: str, change: dict) -> None:
    with pytest.raises(smalti.InvalidInput, match=message):
        session_of(model_of(inputs_of(picks(3)) | change))


def test_earlier_opsets_do_not_have_it() -> None:
    model = model_of(inputs_of(picks(3)))
    model.opset_import[0].version = 28
    with pytest.raises(smalti.InvalidInput, match="opset 28 does not have this operator"):
        session_of(model)


def test_its_opset_has_only_the_operators_that_it_left_unchanged() -> None:
    def load(call: str) -> smalti.InferenceSession:
        head = '<ir_version: 13, opset_import: ["": 29]> m (float[2,2] x) => (float[] y)'
        return session_of(onnx.parser.parse_model(f"{head} {{ y = {call} }}"))

    x = small(2, 2)
    np.testing.assert_array_equal(load("MatMul(x, x)").run(None, {"x": x})[0], x @ x)
    with pytest.raises(smalti.Unsupported, match='Gemm "y": its form in opset 29'):
        load("Gemm(x, x)")
    with pytest.raises(smalti.Unsupported, match='Log1p "y": the operator is not supported'):
        load("Log1p(x)")
