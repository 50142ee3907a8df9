"""PyTorch modules to float32 ONNX graphs with symbolic dimensions."""

import io
import math
import re

import onnx
import onnx_ir
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from models import architectures, late_suite, suite, weightless
from models.architectures import TOKENS, Shapes, Signed
from models.catalog import LATE, SUITE, UNTRAINED, Export

# The root mean square of a layer's output for a unit input, by the layer's name. Quiet ends of
# residual branches keep tokens apart and rounding errors from growing; loud queries and keys make
# attention pick tokens rather than average them.
GAINS = {
    r"(output\.dense|attn\.proj|out_proj|fc2|conv3)$": 0.4,
    r"(query|key|q_proj|k_proj|qkv)$": 1.3,
    r"SelfAttention\.q$": 0.16,  # T5 does not scale its scores
}

# Exporters take a size of one, equal sizes, or a mask that hides nothing for a constant.
EXAMPLE_SIZES = {
    "batch": 2,
    "length": 16,
    "past": 5,
    "total": 21,
    "source": 9,
    "height": 70,
    "width": 98,
    "samples": 4000,
}


def export_trained(name: str, source: Export) -> onnx.ModelProto:
    return to_onnx(architectures.trained(name, source.repository), source.torchscript)


def untrained(name: str) -> nn.Module:
    torch.manual_seed(0)
    return (late_suite if name in LATE else suite if name in SUITE else architectures).untrained(
        name
    )


def export_untrained(name: str) -> onnx.ModelProto:
    """As a weightless graph."""
    module, architecture = untrained(name), UNTRAINED[name]
    _randomize(module)
    inputs: Shapes = {key: ("batch", *shape) for key, shape in architecture.samples.items()}
    model = to_onnx(Signed(module, inputs or TOKENS), architecture.torchscript, architecture.large)
    by_rows = {node.input[1] for node in model.graph.node if node.op_type == "MatMul"}
    for tensor in model.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
            summed = tensor.dims[0] if tensor.name in by_rows else math.prod(tensor.dims[1:])
            weightless.set_deviation(tensor, summed**-0.5)
    weightless.strip(model)
    return model


def export_llama_1b() -> onnx.ModelProto:
    """Each of its matrices is external data that does not exist."""
    torch.manual_seed(0)
    module = architectures.llama_1b()
    for parameter in module.parameters():
        if parameter.dim() == 1:
            nn.init.normal_(parameter, 1, 0.1)
    return to_onnx(architectures.language_model_step(module), torchscript=False, large=True)


@torch.no_grad()
def _randomize(module: nn.Module) -> None:
    """Gives every parameter random values: exporters drop zero biases and merge equal tensors."""
    for layer_name, layer in module.named_modules():
        gain = next((gain for name, gain in GAINS.items() if re.search(name, layer_name)), 1.0)
        for name, parameter in layer.named_parameters(recurse=False):
            if name.startswith("bias"):
                parameter.normal_(0, 0.05)
            elif parameter.dim() == 1:  # the scale of a norm or of a residual branch
                parameter.normal_(1 if name == "weight" else 0.4, 0.1)
            elif isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.RNNBase):
                parameter.normal_(0, gain * parameter[0].numel() ** -0.5)
            elif isinstance(layer, nn.ConvTranspose2d | nn.ConvTranspose3d | Conv1D):
                parameter.normal_(0, gain * len(parameter) ** -0.5)
            else:  # an embedding: a word should outweigh what all inputs have in common
                parameter.normal_(0, 1 if layer_name.endswith("word_embeddings") else 0.3)


def _example(name: str, shape: tuple[int | str, ...], real: torch.dtype) -> torch.Tensor:
    sizes = [EXAMPLE_SIZES[size] if isinstance(size, str) else size for size in shape]
    match name:
        case "input_ids":
            return torch.randint(1000, 30000, sizes)
        case "attention_mask":
            return torch.ones(sizes, dtype=torch.int64).tril(12)
    return torch.randn(sizes, dtype=real)


def to_onnx(signed: Signed, torchscript: bool, large: bool = False) -> onnx.ModelProto:
    """The weights of a `large` model are external data that does not exist."""
    real = next(signed.module.parameters()).dtype
    examples = tuple(_example(name, shape, real) for name, shape in signed.inputs.items())
    axes = {
        name: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
        for name, shape in signed.inputs.items()
    }
    arguments = (signed.module.eval().requires_grad_(False), examples)
    names = {"input_names": list(axes), "output_names": list(signed.outputs)}
    if torchscript:
        file = io.BytesIO()
        torch.onnx.export(
            *arguments, file, **names, dynamo=False, opset_version=17, dynamic_axes=axes
        )
        return onnx.load_from_string(file.getvalue())
    shapes = torch.export.ShapesCollection()
    for example, symbolic in zip(examples, axes.values(), strict=True):
        shapes[example] = dict.fromkeys(symbolic, torch.export.Dim.DYNAMIC)
    program = torch.onnx.export(
        *arguments, **names, dynamic_shapes=shapes.dynamic_shapes(*arguments), verbose=False
    )
    graph = program.model.graph
    program.rename_axes(
        {x.shape[axis].value: name for x in graph.inputs for axis, name in axes[x.name].items()}
    )
    matrices = [x for x in graph.initializers.values() if large and math.prod(x.shape) > 1 << 16]
    for matrix in matrices:
        # A reference to data that is nowhere, since a message cannot hold it all.
        matrix.const_value = onnx_ir.ExternalTensor(
            "absent", None, None, matrix.dtype, shape=matrix.shape, name=matrix.name
        )
    model: onnx.ModelProto = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Python stack traces, which outweigh the graph
    return model
