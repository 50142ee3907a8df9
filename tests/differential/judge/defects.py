"""Where a witness is known to contradict the standard, and why."""

import onnx

from tests.differential.case import FLOAT16, Case, attributes_of


def reference_defect(node: onnx.NodeProto, opset: int, feed: dict) -> str | None:
    given = attributes_of(node)
    match node.op_type:
        case "Loop":
            return "it stacks scalars as columns, and ignores the counter's declared shape"
        case "GRU" | "LSTM" | "RNN" if given.keys() & {
            "activations",
            "clip",
            "input_forget",
        } or any(node.input[4:5]):
            return "it ignores activations, clip, input_forget and sequence_lens"
        case "LRN":
            return "it loops over the batch in place of the channels"
    return None


def onnxruntime_defect(case: Case) -> str | None:
    nodes, types = case.model.graph.node, case.types()
    if any(types.get(name) == FLOAT16 for node in nodes for name in node.input):
        return "it computes float16 in float32, and leaves out the rounding between nodes"
    return None
