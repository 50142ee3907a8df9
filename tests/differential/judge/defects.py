"""Where a witness is known to contradict the standard, and how."""

import numpy as np
import onnx

from tests.differential.case import FLOAT16, FLOAT64, INT8, STRING, Case, attributes_of


def reference_defect(node: onnx.NodeProto, opset: int, feed: dict[str, np.ndarray]) -> str | None:
    """ONNX Runtime then evaluates the node in the reference's place."""
    given, first = attributes_of(node), feed[node.input[0]]
    match node.op_type:
        case "AffineGrid" if given.get("align_corners") and 1 in feed[node.input[1]][2:]:
            return "it divides by zero for a side of one pixel, of which the text says nothing"
        case "GRU" | "LSTM" | "RNN" if given.keys() & {"activations", "clip", "input_forget"}:
            return "it ignores these attributes"
        case "GRU" | "LSTM" | "RNN" if any(node.input[4:5]):
            return "it ignores sequence_lens"
        case "GridSample" if (
            "cubic" in given.get("mode", "") and given.get("padding_mode") == "border"
        ):
            return "it clamps the coordinate, where PyTorch's definition clamps each tap"
        case "Loop":
            return "it stacks scalars as columns, and ignores the counter's declared shape"
        case "LRN" if first.shape[0] != first.shape[1]:
            return "it loops over the batch in place of the channels"
        case "Resize" if given.get("coordinate_transformation_mode") == "align_corners":
            return "it aligns to a fractional length, which the output does not have"
        case "Resize" if given.get("coordinate_transformation_mode") == "pytorch_half_pixel":
            return "it puts a lone pixel at -0.5, where the text says 0"
        case "Resize" if given.get("coordinate_transformation_mode") == "half_pixel_symmetric":
            return "it takes the wrong pixels for a coordinate within a rounding of a whole number"
        case "Resize" if any(node.input[1:2]) and "keep_aspect_ratio_policy" in given:
            return "it spreads the region over a fractional length, which the output does not have"
        case "RoiAlign" if opset < 16:
            return "it shifts by half a pixel, which became the default only in opset 16"
        case "Shape" if min(given.values(), default=0) < -first.ndim:
            return "it does not clamp an axis before the first"
        case "Unique" if given.get("sorted") == 0:
            return "it sorts a lone output, and gathers the others along the wrong axis"
        case "Unsqueeze" if opset < 13 and len(given["axes"]) > 1:
            return "it inserts the axes one by one, so that their order matters"
    return None


def onnxruntime_defect(case: Case) -> str | None:
    """Its answer is then no reason to doubt the bounds."""
    computed = case.types()
    types = computed | {name: it.dtype for name, it in (case.constants() | case.feed).items()}
    for node in case.model.graph.node:
        given, read = attributes_of(node), [types[it] for it in node.input if it]
        if any(computed.get(it) == FLOAT16 for it in node.input):
            return "it computes float16 in float32, and leaves out the rounding between nodes"
        match node.op_type:
            case "AveragePool" | "LpPool" | "MaxPool" if (
                "dilations" in given and "SAME" in given.get("auto_pad", "")
            ):
                return "it pads as if there were no dilations"
            case "ConvInteger" | "MatMulInteger" | "QLinearConv" | "QLinearMatMul" if INT8 in read:
                return "without VNNI its sums of two products saturate at 16 bits"
            case "Einsum" if any(it.size == 0 for it in case.feed.values()):
                return "it divides by an empty batch, and crashes"
            case "Gather" if read[0] == STRING:
                return "it copies only the first string of each slice"
            case "Gelu" | "HardSwish" | "Shrink" if read[0] == FLOAT64:
                return "its constants are float32"
            case "Mod" if read[0].name.endswith("int64") and given.get("fmod"):
                return "it takes the remainder in float64"
            case "MeanVarianceNormalization":
                return "its variance cancels, and it has no epsilon"
            case "Pad" if given.get("mode") == "wrap":
                return "it reads outside an axis that is shorter than the padding"
            case "Sigmoid" | "Tanh":
                return "its approximation loses small results, and may exceed 1"
            case "StringSplit":
                return "it finds no part in an empty string, and trims the last part"
    return None
