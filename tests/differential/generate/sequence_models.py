"""Recurrent layers and attention as single operators, ONNX Runtime's own among them."""

import numpy as np

from tests.differential.case import BOOL, FLOAT32, INT32, INT64, UINT8
from tests.differential.generate import data
from tests.differential.generate.draft import Draft, Value, draws

CONTRIB = "com.microsoft."


def gentle(g: Draft, dtype: np.dtype, *shape: int, constant: float = 0.1) -> Value:
    """Small enough that neither a recurrence nor a softmax magnifies rounding."""
    return g.leaf(g.random.normal(0, 0.5, shape), dtype, constant)


@draws("GRU LSTM RNN")
def recur(g: Draft, operator: str):
    steps, batch, width, hidden = g.between(1, 5), g.between(1, 3), g.between(1, 9), g.between(1, 9)
    direction, dtype = g.maybe("forward", "reverse", "bidirectional"), g.type(operator)
    ways, gates = 1 + (direction == "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[operator]
    layout = g.maybe(0, 0, 1) if g.opset >= 14 else None
    state = (batch, ways, hidden) if layout else (ways, batch, hidden)
    functions = [g.pick(["Sigmoid", "Tanh", "Softsign"]) for _ in range(max(gates - 1, 1) * ways)]
    rare = {
        "sequence_lens": g.maybe(g.leaf(g.several(batch, 1, steps), INT32)),
        "activations": g.maybe(None, functions),
        "clip": g.maybe(None, 0.7),
        "input_forget": g.maybe(None, 0, 1),
    }
    return g.node(
        operator,
        gentle(g, dtype, *((batch, steps) if layout else (steps, batch)), width),
        gentle(g, dtype, ways, gates * hidden, width, constant=0.85),
        gentle(g, dtype, ways, gates * hidden, hidden, constant=0.85),
        B=g.maybe(gentle(g, dtype, ways, 2 * gates * hidden, constant=0.85)),
        initial_h=g.maybe(gentle(g, dtype, *state)),
        initial_c=g.maybe(gentle(g, dtype, *state)),
        P=g.maybe(None, gentle(g, dtype, ways, 3 * hidden)),
        outputs=3 if operator == "LSTM" else 2,
        hidden_size=hidden,
        direction=direction,
        layout=layout,
        linear_before_reset=g.maybe(0, 1),
        **({} if layout else rare),  # No witness has both
    )


def attention_sizes(g: Draft) -> tuple[int, int, int, int, int]:
    """Of the batch, the heads, the queries, the keys and a head."""
    queries = g.pick([1, 1, 2, 5, 17, 70])
    keys = g.pick([queries, queries, 1, 4, 33, 130])
    return g.between(1, 2), g.between(1, 3), queries, keys, g.pick([1, 4, 8, 16, 24, 64])


@draws("Attention")
def attend(g: Draft, operator: str):
    (batch, heads, queries, keys, width), dtype = attention_sizes(g), g.type(operator)
    shared, past, flat = g.between(1, 2), g.pick([0, 0, 3]), g.chance(0.4)

    def sequence(count: int, length: int, flat: bool) -> Value:
        shape = (batch, length, count * width) if flat else (batch, count, length, width)
        return gentle(g, dtype, *shape)

    q = sequence(heads * shared, queries, flat)
    if g.chance(0.15):
        g.leaves[q.name].flat[0] = np.nan
    shape = (*g.narrowed((batch, heads * shared)), queries, past + keys)
    visible = g.random.random(shape) < 0.7
    visible[..., 0] |= g.chance(0.7)
    mask = g.maybe(g.leaf(visible, BOOL), g.leaf(np.where(visible, 0.5, -np.inf), dtype))
    caches = [sequence(heads, past, False) for _ in range(2)] if past else []
    cap = g.maybe(None, 2.0)  # With it, the reference's raw scores are already capped
    lengths = None if past else g.maybe(None, g.leaf(g.several(batch, 1, keys)))
    return g.node(
        operator,
        q,
        sequence(heads, keys, flat),
        sequence(heads, keys, flat),
        mask,
        *caches,
        outputs=g.between(3, 4) if past else 1,
        nonpad_kv_seqlen=lengths,
        qk_matmul_output_mode=g.between(1, 3) if cap else g.maybe(0, 1, 2, 3),
        is_causal=g.maybe(0, 1),
        scale=g.maybe(0.25),
        softcap=cap,
        left_window_size=g.maybe(None, 2),
        right_window_size=g.maybe(None, None, 1),
        q_num_heads=heads * shared if flat else None,
        kv_num_heads=heads if flat else None,
    )


@draws("RotaryEmbedding")
def rotate(g: Draft, operator: str):
    batch, heads, length = g.several(3, 1, 4)
    half, dtype, flat = g.between(2, 9), g.type(operator), g.chance(0.5)
    turned = g.pick([half, half - 1])
    positions = g.maybe(g.leaf(g.random.integers(9, size=(batch, length)), INT64))
    table = (9, turned) if positions else (batch, length, turned)
    shape = (batch, length, heads * 2 * half) if flat else (batch, heads, length, 2 * half)
    return g.node(
        operator,
        *(gentle(g, dtype, *it) for it in (shape, table, table)),
        positions,
        interleaved=g.maybe(0, 1),
        num_heads=heads if flat else None,
        rotary_embedding_dim=2 * turned if turned < half else None,
    )


@draws("CausalConvWithState")
def convolve_causally(g: Draft, operator: str):
    (batch, channels, length), taps = g.several(3, 1, 9), g.between(2, 4)
    dtype = g.type(operator)
    return g.node(
        operator,
        gentle(g, dtype, batch, channels, length),
        gentle(g, dtype, channels, 1, taps, constant=0.85),
        g.maybe(gentle(g, dtype, channels)),
        g.maybe(gentle(g, dtype, batch, channels, taps - 1)),
        outputs=2,
        activation=g.maybe("none", "silu"),
    )


@draws("LinearAttention")
def attend_linearly(g: Draft, operator: str):
    (batch, heads, shared), length, width = g.several(3, 1, 2), g.between(1, 6), g.pick([1, 4, 5])
    rule, dtype = g.pick(["linear", "gated", "delta", "gated_delta"]), g.type(operator)
    decay = -g.random.random((batch, length, g.pick([heads, heads * width])))
    return g.node(
        operator,
        *(gentle(g, dtype, batch, length, it * heads * width) for it in (shared, 1, 1)),
        g.maybe(gentle(g, dtype, batch, heads, width, width)),
        g.leaf(decay, dtype) if "gated" in rule else None,
        g.leaf(g.random.random((batch, length, heads)), dtype) if "delta" in rule else None,
        outputs=2,
        q_num_heads=heads * shared,
        kv_num_heads=heads,
        update_rule=rule,
        scale=g.maybe(0.25),
        chunk_size=g.maybe(2),
    )


@draws(f"{CONTRIB}MultiHeadAttention")
def attend_in_heads(g: Draft, operator: str):
    batch, heads, queries, keys, width = attention_sizes(g)
    q, k, v = (gentle(g, FLOAT32, batch, it, heads * width) for it in (queries, keys, keys))
    bias = g.maybe(None, gentle(g, FLOAT32, 3 * heads * width, constant=1))
    kept = g.random.random((batch, keys)) < 0.7
    kept[:, 0] = True
    return g.contrib(
        "MultiHeadAttention",
        [q, k, v, bias, g.maybe(None, g.leaf(kept, INT32, 0))],
        [(FLOAT32, q.shape)],
        num_heads=heads,
        unidirectional=g.maybe(0, 1, 1),
        scale=g.maybe(0.25),
    )


@draws(f"{CONTRIB}GroupQueryAttention")
def attend_in_groups(g: Draft, operator: str):
    _, heads, queries, _, _ = attention_sizes(g)
    shared, width, past = g.between(1, 3), g.pick([8, 16, 64]), g.pick([0, 1, 6, 40])
    q, k, v = (gentle(g, FLOAT32, 1, queries, it * heads * width) for it in (shared, 1, 1))
    caches = [gentle(g, FLOAT32, 1, heads, past, width, constant=0) for _ in range(2)]
    total = past + queries
    present = (FLOAT32, (1, heads, total, width))
    lengths = [g.leaf([total - 1], INT32, 0), g.leaf(total, INT32, 0)]
    rotary = width > 8 and g.chance(0.5)
    tables = [gentle(g, FLOAT32, 128, width // 2, constant=1) for _ in range(2 * rotary)]
    return g.contrib(
        "GroupQueryAttention",
        [q, k, v, *caches, *lengths, *tables],
        [(FLOAT32, q.shape), present, present],
        num_heads=heads * shared,
        kv_num_heads=heads,
        scale=g.maybe(0.25),
        softcap=g.maybe(None, 2.0),
        local_window_size=g.maybe(None, 3),
        do_rotary=int(rotary),
        rotary_interleaved=g.maybe(0, 1),
    )


@draws(" ".join(CONTRIB + it for it in ("BiasGelu", "FastGelu", "Gelu", "QuickGelu")))
def activate(g: Draft, operator: str):
    name = operator.removeprefix(CONTRIB)
    x = g.tensor(FLOAT32, g.shape(g.between(1, 3), empty=False), data.ORDINARY)
    bias = g.weights(FLOAT32, x.shape[-1:])
    inputs = {"BiasGelu": [x, bias], "FastGelu": [x, g.maybe(bias)]}.get(name, [x])
    alpha = g.maybe(1.0) if name == "QuickGelu" else None
    return g.contrib(name, inputs, [(FLOAT32, x.shape)], alpha=alpha)


@draws(f"{CONTRIB}SkipLayerNormalization {CONTRIB}SkipSimplifiedLayerNormalization")
def skip_norm(g: Draft, operator: str):
    shape = (*g.several(2, 1, 4), g.pick([8, 17, 64]))
    x, skip = (gentle(g, FLOAT32, *shape) for _ in range(2))
    gain, shift, bias = (gentle(g, FLOAT32, shape[-1], constant=0.85) for _ in range(3))
    inputs = [x, skip, gain, *[g.maybe(shift)] * ("Simplified" not in operator), g.maybe(bias)]
    name = operator.removeprefix(CONTRIB)
    return g.contrib(name, inputs, [(FLOAT32, shape)], epsilon=g.maybe(1e-2))


@draws(f"{CONTRIB}FusedMatMul")
def multiply_fused(g: Draft, operator: str):
    (rows, depth, columns), flip_a, flip_b = g.shape(3, empty=False), *g.several(2, 0, 1)
    a = gentle(g, FLOAT32, 2, *(rows, depth)[:: 1 - 2 * flip_a])
    b = gentle(g, FLOAT32, *(depth, columns)[:: 1 - 2 * flip_b], constant=0.7)
    named = {"transA": flip_a, "transB": flip_b, "alpha": g.maybe(0.3)}
    return g.contrib("FusedMatMul", [a, b], [(FLOAT32, (2, rows, columns))], **named)


@draws(f"{CONTRIB}MatMulNBits")
def multiply_packed(g: Draft, operator: str):
    rows, columns, depth = (
        g.pick([1, 1, 3, 9, 40]),
        g.pick([1, 8, 17, 64]),
        g.pick([16, 40, 128, 288]),
    )
    bits, block = g.pick([4, 4, 8]), g.pick([16, 32, 128])
    blocks = -(-depth // block)
    inputs = [
        gentle(g, FLOAT32, rows, depth),
        g.tensor(UINT8, (columns, blocks, block * bits // 8), (data.wide,), 1),
        g.constant(g.random.uniform(0.5, 1, (columns, blocks)) / 2**bits, FLOAT32),
        g.maybe(g.tensor(UINT8, (columns, -(-blocks * bits // 8)), (data.wide,), 1)),
    ]
    named = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    return g.contrib("MatMulNBits", inputs, [(FLOAT32, (rows, columns))], **named)
