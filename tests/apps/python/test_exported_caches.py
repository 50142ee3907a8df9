"""Exports that manage their own KV cache, beside ONNX Runtime on the ordinary one."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import smalti
from models import reference
from tests.apps.python.test_generation import GREEDY, load, tokens_of

DECODER = """
<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
decoder (INPUTS) => (float[] logits, float[] k, float[] v)
<int64[1] one = {1}, float[2] sinks = {1.5, -0.5}> {
  x = Gather(embeddings, input_ids)
  qkv = MatMul(x, projection)
  ATTENTION
  y = Add(x, mixed)
  logits = MatMul(y, head)
}"""
ATTRIBUTES = "num_heads = 2, kv_num_heads = 1, do_rotary = 1, local_window_size = 5, scale = 0.1"
ORDINARY = DECODER.replace(
    "INPUTS",
    "int64[b,n] input_ids, int64[b,t] attention_mask, float[b,1,p,16] past_k, "
    "float[b,1,p,16] past_v",
).replace(
    "ATTENTION",
    f"""lengths = ReduceSum(attention_mask, one)  ends = Sub(lengths, one)
    lasts = Cast<to = 6>(ends)  length = Shape<start = 1>(attention_mask)
    total = Cast<to = 6>(length)
    mixed, k, v = com.microsoft.GroupQueryAttention<{ATTRIBUTES}>(
        qkv, "", "", past_k, past_v, lasts, total, cosines, sines, "", "", sinks)""",
)
WINDOWED = ORDINARY.replace("<num_heads", "<sliding_window_cache = 1, num_heads")
PAGED = DECODER.replace(
    "INPUTS",
    "int64[n] input_ids, float[blocks,size,1,16] past_k, float[blocks,size,1,16] past_v, "
    "int32[b1] starts, int32[b] pasts, int32[b,m] table, int32[n] slots, int32[3] bounds",
).replace(
    "ATTENTION",
    f"""mixed, k, v = com.microsoft.PagedAttention<{ATTRIBUTES}>(qkv, "", "", past_k, past_v,
        starts, pasts, table, cosines, sines, slots, sinks, "", "", "", "", bounds)""",
)
PRUNED = PAGED.replace("bounds) =>", "bounds, int32[w] logits_indices) =>").replace(
    "logits = MatMul(y,", "rows = Gather(y, logits_indices)  logits = MatMul(rows,"
)


def save(text: str, folder: Path) -> Path:
    decoder = onnx.parser.parse_model(text)
    random = np.random.default_rng(0)
    shapes = {"embeddings": (96, 32), "projection": (32, 64), "head": (32, 96)}
    for name, shape in (shapes | {"cosines": (64, 8), "sines": (64, 8)}).items():
        weights = random.normal(0, 0.5, shape).astype(np.float32)
        decoder.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(decoder, folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(WINDOWED, id="windowed"),
        pytest.param(WINDOWED.replace(",p,", ",5,"), id="windowed, of a fixed size"),
        pytest.param(PAGED, id="paged"),
        pytest.param(PAGED.replace("blocks,size", "9,256"), id="paged, of a fixed size"),
        pytest.param(PRUNED, id="paged and pruned"),
    ],
)
def test_the_tokens_are_those_of_the_ordinary_export(text: str, tmp_path: Path) -> None:
    prompts = [[7], [1, 2, 3], list(range(40, 60))]
    peer = reference.open_session(save(ORDINARY, tmp_path))
    expected = [reference.greedy(peer, it, 20) for it in prompts]
    assert len({token for tokens in expected for token in tokens}) > 20
    with load(save(text, tmp_path)) as generator:
        assert generator.context_length == 64
        requests = [generator.submit(it, GREEDY, max_tokens=20) for it in prompts]
        assert tokens_of(generator, *requests) == expected


def paged_with(attribute: str) -> str:
    return PAGED.replace("<num_heads", f"<{attribute}, num_heads")


REFUSALS = {
    "attribute is_causal is not supported": paged_with("is_causal = 0"),
    "attribute rotary_offset is not supported": paged_with("rotary_offset = 8"),
    "attribute kv_cache_layout is not supported": paged_with('kv_cache_layout = "LATENT"'),
    "attribute k_cache_dtype is not supported": paged_with('k_cache_dtype = "int4"'),
    "input k_scale is not supported": PAGED.replace('"", "", bounds', "sinks, sinks, bounds"),
    'input "table" is not supported': PAGED.replace('"", bounds', '"", bounds, table'),
    "an input and an output for each of its keys": PAGED.replace("past_k, past_v,", 'past_k, "",'),
    'its cache "past_k" is shared': PAGED.replace("past_k, past_v,", "past_k, past_k,"),
    '"one" belongs to its KV cache, and is not an input': PAGED.replace(
        "pasts, table", "one, table"
    ),
    'Shape "s" reads "table"': PAGED.replace("y = Add", "s = Shape(table)  y = Add"),
    'Shape "s" reads "past_k"': WINDOWED.replace("y = Add", "s = Shape(past_k)  y = Add"),
    'Neg "s" reads "v"': WINDOWED.replace("y = Add", "s = Neg(v)  y = Add"),
    "attention_bias is not supported with": WINDOWED.replace('"", sinks)', "x, sinks)"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_its_cause(message: str, tmp_path: Path) -> None:
    with pytest.raises(smalti.Unsupported, match=re.escape(message)):
        load(save(REFUSALS[message], tmp_path))


@pytest.mark.parametrize("text", [PAGED, WINDOWED], ids=["paged", "windowed"])
def test_a_session_points_to_the_generator(text: str, tmp_path: Path) -> None:
    with pytest.raises(smalti.Unsupported, match="supported only by a generator"):
        smalti.InferenceSession(save(text, tmp_path), device="cpu")
