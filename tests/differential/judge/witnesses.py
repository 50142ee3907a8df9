"""ONNX Runtime without optimisations, and ONNX's reference implementation."""

from contextlib import suppress

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tests.differential.case import BFLOAT16, FLOAT32, STRING, code_of, is_float, model_of, port
from tests.differential.judge.defects import reference_defect

onnxruntime.set_default_logger_severity(4)


class Declined(Exception):
    """The witness does not implement this."""


def run_onnxruntime(model: onnx.ModelProto, feed: dict) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    ports = (*model.graph.input, *model.graph.output)
    if any(it.type.tensor_type.elem_type == code_of(BFLOAT16) for it in ports):
        raise Declined("ONNX Runtime takes no bfloat16 from NumPy")
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
        return session.run(None, feed)
    except Exception as error:  # Its errors share no other base
        raise Declined(str(error)) from error


def run_reference(model: onnx.ModelProto, feed: dict) -> list[np.ndarray]:
    try:
        results = [np.asarray(it) for it in ReferenceEvaluator(model).run(None, feed)]
    except Exception as error:  # Whatever NumPy raises
        raise Declined(repr(error)) from error
    return [it.astype(STRING) if it.dtype.kind == "U" else it for it in results]


def evaluate(node: onnx.NodeProto, opset: int, feed: dict) -> list[np.ndarray]:
    """One node by the reference or, where that lacks it or is wrong, in ONNX Runtime."""

    def alone(feed: dict, opset: int) -> onnx.ModelProto:
        inputs = [port(name, it.dtype, it.shape) for name, it in feed.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
        return model_of(helper.make_graph([node], "node", inputs, outputs), opset)

    if not reference_defect(node, opset, feed):
        with suppress(Declined):
            return run_reference(alone(feed, opset), feed)
    # ONNX Runtime lacks many kernels for float64, and for the opsets that only added types.
    opset = min(opset, 21)
    with suppress(Declined):
        return run_onnxruntime(alone(feed, opset), feed)
    feed = {name: it.astype(FLOAT32) if is_float(it.dtype) else it for name, it in feed.items()}
    return run_onnxruntime(alone(feed, opset), feed)
