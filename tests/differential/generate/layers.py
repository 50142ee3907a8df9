"""Products, convolutions and pooling."""

import numpy as np

from tests.differential.case import is_float
from tests.differential.generate import data
from tests.differential.generate.draft import Draft, Misfit, Value, draws
from tests.differential.generate.reductions import summable

EQUATIONS = """ij,jk->ik ij,kj bij,bjk->bik bhqd,bhkd->bhqk ...ij,...jk->...ik i,i i,j->ij
    ij,ij->j ij->ji ii->i ii ijk->j ...i->... bi,ij,bj->b ij,j->i ijk,kl->lij iij,jk->ki""".split()


@draws("MatMul")
def multiply(g: Draft, operator: str):
    x = summable(g, operator, 1)
    shape = g.pick([(x.shape[-1], g.size())] * 3 + [x.shape[-1:]])
    if len(shape) == 2 and g.chance(0.3):
        shape = (*g.narrowed(x.shape[:-2]), *shape)
    if g.chance(0.1) and x.rank == 2:
        return g.node(operator, x, g.node("Transpose", x))
    w = g.tensor(x.dtype, shape) if is_float(x.dtype) and g.chance(0.3) else None
    return g.node(operator, x, w or g.weights(x.dtype, shape))


@draws("Gemm")
def gemm(g: Draft, operator: str):
    x = g.operand(operator, 2, 2)
    if not is_float(x.dtype):
        x = g.tensor(x.dtype, x.shape, data.ORDINARY)
    flip_a, flip_b = g.maybe(0, 1), g.maybe(0, 1)
    (rows, depth), columns = x.shape[:: -1 if flip_a else 1], g.size()
    w = g.weights(x.dtype, (columns, depth) if flip_b else (depth, columns))
    bias = g.weights(x.dtype, g.narrowed((rows, columns)))
    factors = (1.0, 2.0, 0.3, -0.5) if is_float(x.dtype) else (1.0, 2.0)
    named = {"alpha": g.maybe(*factors), "beta": g.maybe(*factors)}
    bias = g.maybe(bias, bias) if g.opset >= 11 else bias
    return g.node(operator, x, w, bias, transA=flip_a, transB=flip_b, **named)


@draws("Einsum")
def einsum(g: Draft, operator: str):
    equation, dtype = g.pick(EQUATIONS), g.type(operator)
    terms = equation.split("->")[0].replace("...", "yz").split(",")
    letters = sorted(set("".join(terms)))
    sizes = dict(zip(letters, g.shape(len(letters)), strict=True))
    styles = () if is_float(dtype) and len(terms) < 3 else data.ORDINARY
    operands = [g.tensor(dtype, [sizes[it] for it in term], styles, 0.3) for term in terms]
    return g.node(operator, *operands, equation=equation)


def window(g: Draft, operator: str, sizes: tuple) -> dict:
    """The attributes of a window that fits in the padded image, and never lies wholly outside."""
    count = len(sizes)
    kernel = [g.pick([1, 2, 3, 3, 3, 4, 5]) for _ in sizes]
    dilations = g.maybe(None, g.several(count, 1, 2)) if g.has(operator, "dilations") else None
    mode = g.maybe(None, None, None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    pads = g.maybe(*[[g.between(0, it - 1) for it in kernel * 2]] * 3)
    pads = pads if mode in (None, "NOTSET") else None
    for axis, size in enumerate(sizes):
        step = dilations[axis] if dilations else 1
        padded = size + (pads[axis] + pads[axis + count] if pads else 0)
        if size < step or ((kernel[axis] - 1) * step >= padded and "SAME" not in (mode or "")):
            raise Misfit("the window is larger than the image")
    strides = g.maybe(g.several(count, 1, 3))
    if "SAME" in (mode or "") and strides:  # The standard's padding would be negative
        strides = [min(pair) for pair in zip(strides, kernel, strict=True)]
    return {
        "kernel_shape": kernel,
        "strides": strides,
        "dilations": dilations,
        "pads": pads,
        "auto_pad": mode,
    }


def filters(g: Draft, channels: int) -> tuple[int, int]:
    """The numbers of groups and of features."""
    groups = g.pick([1, 1, channels, g.pick([it for it in (1, 2, 3, 4) if channels % it == 0])])
    return groups, groups * (g.size(empty=False) if groups == 1 else g.between(1, 3))


@draws("Conv")
def convolve(g: Draft, operator: str):
    x = g.operand(operator, 3, empty=False)
    named, (groups, features) = window(g, operator, x.shape[2:]), filters(g, x.shape[1])
    w = g.weights(x.dtype, (features, x.shape[1] // groups, *named["kernel_shape"]))
    named["kernel_shape"] = g.maybe(named["kernel_shape"])
    return g.node(operator, x, w, g.maybe(g.weights(x.dtype, [features])), group=groups, **named)


@draws("ConvTranspose")
def spread(g: Draft, operator: str):
    x = g.operand(operator, 3, 4, empty=False)
    named, (groups, features) = window(g, operator, x.shape[2:]), filters(g, x.shape[1])
    w = g.weights(x.dtype, (x.shape[1], features // groups, *named["kernel_shape"]))
    if named["strides"] and "SAME" not in (named["auto_pad"] or ""):
        named["output_padding"] = g.maybe([g.between(0, it - 1) for it in named["strides"]])
    if g.opset >= 11 and not named["pads"] and named["auto_pad"] != "VALID" and g.chance(0.2):
        steps = (named[it] or 1 for it in ("strides", "dilations"))
        whole = sum(map(np.multiply, steps, np.subtract([x.shape[2:], w.shape[2:]], 1))) + 1
        named["output_shape"] = np.maximum(whole - g.several(x.rank - 2, 0, 3), 1).tolist()
    if g.opset < 11 and "SAME" in (named["auto_pad"] or ""):
        raise Misfit("opset 11 exchanged the two sides in the text, and no runtime followed")
    y = g.node(operator, x, w, g.maybe(g.weights(x.dtype, [features])), group=groups, **named)
    if not all(y.shape):
        raise Misfit("the padding takes away everything")
    return y


@draws("AveragePool LpPool MaxPool")
def pool(g: Draft, operator: str):
    x = g.operand(operator, 3, empty=False)
    named = window(g, operator, x.shape[2:])
    # With auto_pad, the formulas of the text and of shape inference differ in ceil_mode.
    named["ceil_mode"] = g.maybe(0, 1) if named["auto_pad"] in (None, "NOTSET", "VALID") else None
    if operator == "MaxPool" and g.opset >= 8 and g.chance(0.3):
        named |= {"outputs": 2, "storage_order": g.maybe(0, 1)}
    y = g.node(operator, x, count_include_pad=g.maybe(0, 1), p=g.maybe(1, 2, 3), **named)
    if named["ceil_mode"] and g.opset < 22:  # Shape inference then counts a window in the padding
        del g.operands[-named.get("outputs", 1) :]
    return y


@draws("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def pool_all(g: Draft, operator: str):
    return g.node(operator, g.operand(operator, 3, empty=False), p=g.maybe(1, 2, 3))


@draws("MaxUnpool")
def unpool(g: Draft, operator: str):
    shape, kernel = g.several(4, 1, 5), g.several(2, 1, 3)
    x = g.tensor(g.type(operator), shape)
    places = g.random.permutation(np.prod([*shape, *kernel]))[: np.prod(shape)].reshape(shape)
    return g.node(operator, x, g.leaf(places), kernel_shape=kernel, strides=kernel)


@draws("Col2Im")
def fold(g: Draft, operator: str):
    image, block = g.several(2, 5, 8), g.several(2, 1, 3)
    pads, strides, dilations = g.several(4, 0, 2), g.several(2, 1, 2), g.several(2, 1, 2)
    room = np.add(image, pads[:2]) + pads[2:] - np.multiply(dilations, np.subtract(block, 1)) - 1
    shape = (g.between(1, 2), g.between(1, 2) * np.prod(block), np.prod(room // strides + 1))
    x: Value = g.tensor(g.type("Conv"), [int(it) for it in shape], data.ORDINARY)
    named = {"pads": pads, "strides": strides, "dilations": dilations}
    return g.node(operator, x, image_shape=image, block_shape=block, **named)
