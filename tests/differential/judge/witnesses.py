"""ONNX Runtime without optimisations, and ONNX's reference implementation."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tests.differential.case import BFLOAT16, FLOAT32, STRING, code_of, is_float, model_of, port
from tests.differential.judge.defects import reference_defect


class Declined(Exception):
    """The witness does not implement this."""


def run_onnxruntime(model: onnx.ModelProto, feed: dict) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.x64quantprecision", "1")  # Or AVX2 saturates bytes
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


def evaluate(node: onnx.NodeProto, opset: int, feed: dict, types: list) -> list[np.ndarray]:
    """One node by the reference or, where that lacks it or is known to be wrong, in ONNX Runtime."""

    def alone(feed: dict) -> onnx.ModelProto:
        inputs = [port(name, it.dtype, it.shape) for name, it in feed.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
        return model_of(helper.make_graph([node], "node", inputs, outputs), opset)

    try:
        if reason := reference_defect(node, opset, feed):
            raise Declined(reason)
        return run_reference(alone(feed), feed)
    except Declined:
        if node.op_type not in ("If", "Loop", "Scan"):  # Whose bodies fix their types
            feed = {
                name: it.astype(FLOAT32) if is_float(it.dtype) else it for name, it in feed.items()
            }
        results = run_onnxruntime(alone(feed), feed)
    return results
