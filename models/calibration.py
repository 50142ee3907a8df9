"""Scales a weightless graph's convolutions so that its activations stay near one.

Transformers rescale themselves at every norm. A convolutional network whose batch norms are folded
does not: with random weights its activations fade or explode, and its answer forgets the input.
This does once what the batch norms would have done, after Mishkin and Matas's "All you need is a
good init".
"""

from collections import Counter

import numpy as np
import onnx
from onnx import helper, numpy_helper

from models import reference, weightless
from models.samples import Tensors, make_inputs

# The share of each channel's mean that its bias cancels. More makes the answer depend more on the
# input, and on rounding errors too. At 0.7, rounding every layer to fp16 moves the U-Net's answer
# by 0.3%.
CENTERING = 0.7
SAMPLES = 4
# Near one, a SiLU's gain grows with its input, so that a slightly louder sample explodes. Inputs
# this much larger see nearly a ReLU. Centring has the same fault, so such a network gets none.
SILU_LOUDNESS = 4


def calibrate(model: onnx.ModelProto) -> None:
    """Gives each convolution the output that it would have for an input of unit white noise."""
    if any(node.op_type.endswith("Normalization") for node in model.graph.node):
        return
    if not any(node.op_type == "Conv" for node in model.graph.node):
        return
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    values = {name: weightless.values_of(tensor) for name, tensor in tensors.items()}
    values |= make_inputs(model.graph, SAMPLES, seed=1)
    readers = Counter(name for node in model.graph.node for name in node.input)
    gated = {node.input[0] for node in model.graph.node if node.op_type == "Sigmoid"}
    feed_silus = {name for name in gated if readers[name] > 1}
    centering = 0 if feed_silus else CENTERING
    for node in model.graph.node:
        if node.op_type == "Conv":
            _, weight, bias = (tensors.get(name) for name in node.input)
            assert weight is not None and bias is not None
            loudness = SILU_LOUDNESS if node.output[0] in feed_silus else 1
            _calibrate_convolution(model, node, weight, bias, values, loudness, centering)
        values |= evaluate(model, node, values)
        for name in node.input:
            readers[name] -= 1
            if readers[name] == 0:
                values.pop(name, None)


def _calibrate_convolution(
    model: onnx.ModelProto,
    node: onnx.NodeProto,
    weight: onnx.TensorProto,
    bias: onnx.TensorProto,
    values: Tensors,
    loudness: float,
    centering: float,
) -> None:
    offset = values[bias.name]
    (output,) = evaluate(model, node, values | {bias.name: np.zeros_like(offset)}).values()
    shift = centering * output.mean(axis=(0, *range(2, output.ndim)), keepdims=True)
    deviation = weightless.deviation(weight)
    assert deviation is not None
    gain = loudness * deviation * np.sqrt(np.prod(weight.dims[1:]))
    factor = float(gain / np.sqrt(np.mean((output - shift) ** 2)))
    weightless.set_deviation(weight, deviation * factor)
    values[weight.name] = weightless.values_of(weight)
    values[bias.name] = offset - factor * shift.ravel()
    bias.CopyFrom(numpy_helper.from_array(values[bias.name], bias.name))


def evaluate(model: onnx.ModelProto, node: onnx.NodeProto, values: Tensors) -> Tensors:
    """Runs one node of a model on ONNX Runtime."""
    inputs = {name: values[name] for name in node.input if name}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    single = helper.make_model(
        helper.make_graph([node], "node", declared, outputs),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
    )
    return reference.run(reference.open_session(single.SerializeToString()), inputs)
