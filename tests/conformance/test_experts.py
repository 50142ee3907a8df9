"""MoE and QMoE, against ONNX Runtime. Its CPU has one layout of gated layers, the interleaved one,
so the others are compared with its result for the same weights in that layout."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import smalti
from models.command import DEFAULT_BINARY
from tests.conformance.test_contrib import (
    EMULATED,
    codes,
    reals,
    results_of,
    verify,
    write_folder,
)

EXPERTS, HIDDEN, WIDTH = 6, 64, 32
GPUS = ["sm_90a", "sm_80", "gfx942"]
ROUTED = [reals(2, 5, HIDDEN), reals(10, EXPERTS) * 3]
TOP_2 = {"k": 2, "normalize_routing_weights": 1}
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}


def sizes(attributes: dict) -> list[tuple[int, int]]:
    return [(WIDTH * (2 if "swiglu_fusion" in attributes else 1), HIDDEN), (HIDDEN, WIDTH)]


def moe(attributes: dict, biased: bool = True) -> tuple:
    inputs = list(ROUTED)
    for rows, depth in sizes(attributes):
        inputs += [reals(EXPERTS, rows, depth) / 2, reals(EXPERTS, rows) if biased else None]
    return "MoE", inputs, "x", attributes


def qmoe(attributes: dict, bits: int, block: int = 0, zeros: bool = False) -> tuple:
    inputs, points = list(ROUTED), []
    for rows, depth in sizes(attributes):
        groups = (EXPERTS, rows, depth // block) if block else (EXPERTS, rows)
        weights = codes(EXPERTS, rows, depth * bits // 8)
        inputs += [weights, reals(*groups) / 2**bits, reals(EXPERTS, rows)]
        points += [codes(*groups[:-1], groups[-1] * bits // 8) if zeros else None]
    blocks = {"block_size": block} if block else {}
    inputs += [None] * 3 + points + [None]
    return "QMoE", inputs, "x", TOP_2 | attributes | blocks | {"expert_weight_bits": bits}


def with_router_weights(case: tuple, normalise: int) -> tuple:
    inputs = [*case[1], abs(reals(10, EXPERTS)) + 0.1]
    return "QMoE", inputs, "x", case[3] | {"normalize_routing_weights": normalise}


def relaid(case: tuple, changes: dict) -> tuple:
    """An interleaved case, with its gates and linear parts in halves or in fc1 and fc3."""
    inputs, parts = [*case[1], None, None], 2 if case[0] == "MoE" else 3
    for k in range(2, 2 + parts):
        halves = inputs[k][:, ::2], inputs[k][:, 1::2]
        if changes["swiglu_fusion"] == 2:
            inputs[k] = np.concatenate(halves, axis=1)
        else:
            inputs[k], inputs[k + 2 * parts] = halves
    return case[0], inputs[: 8 if case[0] == "MoE" else 14], "x", case[3] | changes


def with_many_tokens(case: tuple) -> tuple:
    """Enough for a grouped GEMM on any device."""
    return case[0], [reals(2, 20, HIDDEN), reals(40, EXPERTS) * 3, *case[1][2:]], *case[2:]


CASES = {
    "defaults": moe({}, biased=False),
    **{it: moe(TOP_2 | {"activation_type": it}) for it in ("gelu", "silu", "identity")},
    "unnormalised": moe(SWIGLU | {"k": 3}),
    "all": moe(SWIGLU | {"k": EXPERTS}),
    "clamped": moe(TOP_2 | CLAMPED),
    **{f"{bits}_bits": qmoe(CLAMPED, bits) for bits in (2, 4, 8)},
    **{f"{bits}_bit_blocks": qmoe(SWIGLU, bits, 32) for bits in (4, 8)},
    **{f"{bits}_bit_zeros": qmoe(SWIGLU, bits, 16, zeros=True) for bits in (4, 8)},
    "row_zeros": qmoe({"activation_type": "relu"}, 4, zeros=True),
    **{f"router_weights_{it}": with_router_weights(qmoe(SWIGLU, 8), it) for it in (0, 1)},
}
CASES |= {f"many_{it}": with_many_tokens(CASES[it]) for it in ("clamped", "4_bit_zeros", "8_bits")}
LAYOUTS = {
    "many_apart": ("many_clamped", {"swiglu_fusion": 0}),
    "halves": ("clamped", {"swiglu_fusion": 2}),
    "apart": ("clamped", {"swiglu_fusion": 0}),
    "gated_silu": ("unnormalised", {"swiglu_fusion": 0, "activation_type": "silu"}),
    "4_bit_halves": ("4_bit_blocks", {"swiglu_fusion": 2}),
    "8_bits_apart": ("8_bits", {"swiglu_fusion": 0}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory: pytest.TempPathFactory) -> Path:
    root = tmp_path_factory.mktemp("experts")
    pairs = {name: (case, case) for name, case in CASES.items()}
    pairs |= {name: (relaid(CASES[it], how), CASES[it]) for name, (it, how) in LAYOUTS.items()}
    for name, (case, peer) in pairs.items():
        (root / name).mkdir()
        write_folder(root / name, case, results_of(peer, fed=2), fed=2)
    return root


@pytest.mark.parametrize("gpu", ["", *GPUS])
def test_experts_agree_with_onnx_runtime(folders: Path, gpu: str, tmp_path: Path) -> None:
    verify(folders, tmp_path, emulated=gpu)


def run(case: tuple, tmp_path: Path) -> np.ndarray:
    write_folder(tmp_path, case, case[1][:1], fed=2)
    session = smalti.InferenceSession(tmp_path / "model.onnx", device="cpu")
    return session.run(None, {"x0": case[1][0], "x1": case[1][1]})[0]


def test_qmoe_obeys_normalize_routing_weights(tmp_path: Path) -> None:
    """ONNX Runtime's CPU normalises whatever the attribute says, so its result is scaled back."""
    case = CASES["4_bit_blocks"]
    shares = np.sort(np.exp(ROUTED[1]))
    chosen = (shares[:, -2:].sum(1) / shares.sum(1)).reshape(2, 5, 1)
    actual = run((*case[:3], case[3] | {"normalize_routing_weights": 0}), tmp_path)
    np.testing.assert_allclose(actual, results_of(case, fed=2)[0] * chosen, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["clamped", "many_clamped"])
def test_an_expert_that_no_token_chose_is_not_read(name: str, tmp_path: Path) -> None:
    inputs = [it.copy() for it in CASES[name][1]]
    inputs[1][:, 3] = -100
    case = "MoE", inputs, "x", CASES[name][3]
    (expected,) = results_of(case, fed=2)
    for weights in inputs[2:]:
        weights[3] = np.nan
    np.testing.assert_allclose(run(case, tmp_path), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["clamped", "4_bit_blocks", "many_clamped"])
def test_float16_rounds_only_the_operands_and_the_result(name: str, tmp_path: Path) -> None:
    def converted(inputs: list, kind: type) -> list:
        return [it if it is None or it.dtype == np.uint8 else it.astype(kind) for it in inputs]

    operator, inputs, wanted, attributes = CASES[name]
    halves = converted(inputs, np.float16)
    (expected,) = results_of((operator, converted(halves, np.float32), wanted, attributes), fed=2)
    write_folder(tmp_path, (operator, halves, wanted, attributes), [expected.astype("e")], fed=2)
    for gpu in ("", "sm_90a"):
        verify(tmp_path, tmp_path / "cache", emulated=gpu)


@pytest.mark.parametrize("device", ["cpu", *GPUS])
@pytest.mark.parametrize("name", ["clamped", "4_bit_zeros"])
def test_the_weights_are_neither_copied_nor_unpacked(
    name: str, device: str, tmp_path: Path
) -> None:
    """It has enough tokens and experts for the plan to count in megabytes."""
    operator, inputs, wanted, attributes = CASES[name]
    weights = [it if it is None else np.repeat(it, 40, axis=0) for it in inputs[2:]]
    routed = [reals(2048, HIDDEN), reals(2048, EXPERTS * 40)]
    write_folder(tmp_path, (operator, routed + weights, wanted, attributes), routed[:1], fed=2)
    command = [DEFAULT_BINARY if device == "cpu" else EMULATED, "inspect", "--plan"]
    command += ["--device", device, tmp_path / "model.onnx"]
    plan = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    held, arena = map(float, re.findall(r"weights (\S+) MB, arena (\S+) MB", plan)[0])
    assert held == pytest.approx(sum(it.nbytes for it in weights if it is not None) / 1e6, abs=0.1)
    assert arena < 2048 * attributes["k"] * weights[0][0].nbytes / 1e6  # One layer's copies


def changed(name: str, inputs: dict | None = None, **attributes: object) -> tuple:
    operator, given, wanted, usual = CASES[name]
    given = dict(enumerate(given)) | (inputs or {})
    return operator, [given.get(k) for k in range(max(given) + 1)], wanted, usual | attributes


@pytest.mark.parametrize(
    ("message", "case"),
    {
        "use_sparse_mixer is not supported": changed("gelu", use_sparse_mixer=1),
        "activation_alpha is not supported": changed("silu", activation_alpha=2.0),
        "weights_prepacked is not supported": changed("4_bits", weights_prepacked=1),
        'quant_type "fp4" is not supported': changed("4_bits", quant_type="fp4"),
        "fc2_expert_weight_bits is not supported": changed("4_bits", fc2_expert_weight_bits=8),
        "fc1_global_scale is not supported": changed("4_bits", {15: reals(EXPERTS)}),
        "fc3_experts_bias is not supported": changed("gelu", {7: reals(EXPERTS, WIDTH)}),
        "3-bit weights": changed("4_bits", expert_weight_bits=3),
        'activation_type cannot be "tanh"': changed("gelu", activation_type="tanh"),
        "k is 0": changed("gelu", k=0),
        "k is 7, and there are 6 experts": changed("gelu", k=7),
        "swiglu_fusion cannot be 1": changed("gelu", swiglu_fusion=1),
        "fc3_experts_weights or swiglu_fusion": changed("clamped", swiglu_fusion=0),
        "block_size is -1": changed("4_bits", block_size=-1),
        "fc2_scales is missing": changed("4_bits", {6: None}),
        "fc1_scales has shape": changed("4_bit_blocks", block_size=16),
        "router_probs has shape": changed("gelu", {1: reals(9, EXPERTS)}),
        "fc1_experts_weights has shape": changed("gelu", {2: reals(EXPERTS, HIDDEN, WIDTH)}),
    }.items(),
)
def test_a_refusal_names_its_cause(message: str, case: tuple, tmp_path: Path) -> None:
    with pytest.raises(smalti.Error, match=message):
        run(case, tmp_path)
