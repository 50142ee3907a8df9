"""Operators that interpolate images or transform signals.

Their data is ordinary, since the standard does not say whether a weight of zero reads its pixel.
Where a coordinate is rounded or compared, it is a binary fraction, which every float holds."""

import numpy as np

from tests.differential.case import FLOAT32, FLOAT64, FLOATS, INT64, code_of
from tests.differential.generate import data
from tests.differential.generate.draft import Draft, Misfit, Value, draws


def image(g: Draft, operator: str, shape=None) -> Value:
    dtype = g.pick([FLOAT32, g.pick([it for it in g.types(operator) if it in FLOATS])])
    shape = shape or (*g.several(2, 1, 2), *g.several(2, 1, 7))
    return g.tensor(dtype, shape, data.ORDINARY)


def eighths(g: Draft, low: float, high: float, shape, dtype: np.dtype) -> Value:
    return g.leaf(g.random.integers(low * 8, high * 8 + 1, shape) / 8, dtype, 0.1)


@draws("Resize Upsample")
def resize(g: Draft, operator: str):
    x = image(g, operator)
    mode = g.maybe("nearest", "linear", "linear", "cubic" if g.opset >= 11 else "linear")
    smooth = mode in ("linear", "cubic")
    choices = [1, 2, 2, 4] if g.opset < 11 else [0.5, 1, 2, 2, 4] + [0.75, 1.5, 1.25, 3] * smooth
    scales = [max(g.pick(choices), 1 if size == 1 else 0) for size in x.shape[2:]]
    if g.opset < 11:
        factors = [1.0, 1.0, *map(float, scales)]
        return g.node(
            operator, x, scales=g.leaf(factors, FLOAT32) if g.opset > 8 else factors, mode=mode
        )
    transforms = ["half_pixel", "pytorch_half_pixel", "asymmetric"]
    transforms += ["align_corners"] * smooth + ["half_pixel_symmetric"] * (smooth and g.opset >= 19)
    transform = g.maybe(*transforms)
    axes = g.maybe([2, 3]) if g.opset >= 18 else None
    first = 2 if axes else 0
    by_size = smooth and g.chance(0.5)
    sizes = g.ints([*x.shape[:2], *g.several(2, 2, 10)][first:]) if by_size else None
    nothing = region = g.constant([], FLOAT32) if g.opset < 13 else None
    if by_size and g.chance(0.2):
        # No sample then lies on the image's edge, where it could be either side.
        transform, starts = "tf_crop_and_resize", [0, 0, *g.random.uniform(-0.2, 0.4, 2)][first:]
        region = g.leaf(starts + [1, 1, *g.random.uniform(0.6, 1.2, 2)][first:], FLOAT32, 0.85)
    antialias = g.maybe(0, 1) if smooth and region is nothing else None
    policy = g.maybe("not_larger", "not_smaller") if axes and sizes else None
    # These are judged by ONNX Runtime, which copies an axis that keeps its length, at any scale.
    kept = any(
        it != 1 and int(it * size) == size for it, size in zip(scales, x.shape[2:], strict=True)
    )
    if transform in ("pytorch_half_pixel", "half_pixel_symmetric") and (
        policy if by_size else kept
    ):
        raise Misfit("no witness is right")
    if transform == "tf_crop_and_resize" and policy:
        raise Misfit("at a scale of 1, both witnesses forget to crop")
    return g.node(
        operator,
        x,
        region,
        nothing if by_size else g.leaf([1, 1, *scales][first:], FLOAT32, 0.85),
        sizes,
        mode=mode,
        axes=axes,
        antialias=antialias,
        coordinate_transformation_mode=transform,
        nearest_mode=g.maybe("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        extrapolation_value=g.maybe(7.0),
        cubic_coeff_a=g.maybe(-0.5),
        exclude_outside=g.maybe(0, 1) if mode == "cubic" else None,
        keep_aspect_ratio_policy=policy,
    )


@draws("GridSample")
def sample(g: Draft, operator: str):
    x = image(g, operator, (*g.several(2, 1, 2), *g.several(2, 2, 7)))
    modes = ("linear", "nearest", "cubic") if g.opset >= 20 else ("bilinear", "nearest", "bicubic")
    return g.node(
        operator,
        x,
        eighths(g, -2, 2, (x.shape[0], *g.several(2, 1, 4), 2), x.dtype),
        mode=g.maybe(*modes),
        padding_mode=g.maybe("zeros", "border", "reflection"),
        align_corners=g.maybe(0, 1),
    )


@draws("AffineGrid")
def grid(g: Draft, operator: str):
    count, batch = g.between(2, 3), g.between(1, 2)
    theta = image(g, operator, (batch, count, count + 1))
    size = [batch, 1, *g.several(count - 1, 1, 4), g.pick([1, 2, 5, 49, 300])]
    return g.node(operator, theta, size=size, align_corners=g.maybe(0, 1))


@draws("MaxRoiPool RoiAlign")
def pool_regions(g: Draft, operator: str):
    x, count = image(g, operator), g.between(1, 3)
    starts = g.random.integers(-2, 12, (count, 2)) / 2
    boxes = np.concatenate([starts, starts + g.random.integers(1, 12, (count, 2)) / 2], 1)
    owners = g.several(count, 0, x.shape[0] - 1)
    height, width, factor = g.pick([1, 2, 4]), g.pick([1, 2, 4]), g.maybe(0.5)
    if operator == "MaxRoiPool":
        regions = g.leaf(np.column_stack([owners, boxes]), x.dtype)
        return g.node(operator, x, regions, pooled_shape=[height, width], spatial_scale=factor)
    return g.node(
        operator,
        x,
        g.leaf(boxes, x.dtype),
        g.leaf(owners),
        output_height=height,
        output_width=width,
        spatial_scale=factor,
        sampling_ratio=g.pick([1, 2]),
        mode=g.maybe("avg", "max"),
        coordinate_transformation_mode=g.maybe("half_pixel", "output_half_pixel"),
    )


@draws("DeformConv")
def deform(g: Draft, operator: str):
    groups, offsets, kernel = g.between(1, 2), g.between(1, 2), g.several(2, 1, 2)
    x = image(g, operator, (1, 2, *g.several(2, 3, 4)))
    pads, strides, dilations = g.several(4, 0, 1), g.several(2, 1, 2), g.several(2, 1, 2)
    room = np.add(x.shape[2:], pads[:2]) + pads[2:] - np.multiply(dilations, np.subtract(kernel, 1))
    places, taps = ((room - 1) // strides + 1).tolist(), offsets * kernel[0] * kernel[1]
    return g.node(
        operator,
        x,
        g.weights(x.dtype, (2, 2 // groups, *kernel)),
        eighths(g, -2, 2, (1, 2 * taps, *places), x.dtype),
        g.maybe(g.weights(x.dtype, [2])),
        g.maybe(eighths(g, 0, 1, (1, taps, *places), x.dtype)),
        group=groups,
        offset_group=offsets,
        pads=pads,
        strides=strides,
        dilations=dilations,
    )


@draws("DFT")
def fourier(g: Draft, operator: str):
    parts = g.between(1, 2)
    x = image(g, operator, (g.between(1, 2), g.between(1, 33), g.between(1, 5), parts))
    inverse = g.maybe(0, 1)
    return g.node(
        operator,
        x,
        dft_length=g.maybe(g.between(1, 20)),
        axis=g.maybe(1, 2, -2),
        inverse=inverse,
        onesided=g.maybe(0, 1) if parts == 1 and not inverse else None,
    )


@draws("STFT")
def spectrogram(g: Draft, operator: str):
    x, length = image(g, operator, (g.between(1, 2), g.between(20, 60), 1)), g.between(2, 20)
    step, taper = g.ints(g.between(1, 9)), g.maybe(g.weights(x.dtype, [length]))
    return g.node(operator, x, step, taper, g.ints(length), onesided=g.pick([0, 1]))


@draws("BlackmanWindow HammingWindow HannWindow")
def taper(g: Draft, operator: str):
    size, dtype = g.ints(g.between(2, 40), INT64), g.maybe(code_of(FLOAT32), code_of(FLOAT64))
    return g.node(operator, size, periodic=g.maybe(0, 1), output_datatype=dtype)
