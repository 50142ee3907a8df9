"""PyTorch modules to float32 ONNX graphs with a symbolic batch, and length where there is one."""

import io
import re

import onnx
import torch
from torch import nn

from models import architectures
from models.catalog import ARCHITECTURES, Network

# The root mean square of a layer's output for a unit input, by the layer's name. Quiet ends of
# residual branches keep tokens apart and rounding errors from growing; loud queries and keys make
# attention pick tokens rather than average them.
GAINS = {
    r"(output\.dense|attn\.proj|out_proj|fc2|conv3)$": 0.4,
    r"(query|key|q_proj|k_proj|qkv)$": 1.3,
}


def export_trained(network: Network) -> onnx.ModelProto:
    assert network.repository is not None
    return _export(architectures.trained(network.repository), network)


def export_untrained(name: str) -> onnx.ModelProto:
    torch.manual_seed(0)
    module = architectures.untrained(name)
    _randomize(module)
    return _export(module, ARCHITECTURES[name])


@torch.no_grad()
def _randomize(module: nn.Module) -> None:
    """Gives every parameter random values: exporters drop zero biases and merge equal tensors."""
    for layer_name, layer in module.named_modules():
        gain = next((gain for name, gain in GAINS.items() if re.search(name, layer_name)), 1.0)
        for name, parameter in layer.named_parameters(recurse=False):
            if name == "bias":
                parameter.normal_(0, 0.05)
            elif parameter.dim() == 1:  # the scale of a norm or of a residual branch
                parameter.normal_(1 if name == "weight" else 0.4, 0.1)
            elif isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
                parameter.normal_(0, gain * parameter[0].numel() ** -0.5)
            elif isinstance(layer, nn.ConvTranspose2d):
                parameter.normal_(0, gain * layer.in_channels**-0.5)
            else:  # an embedding: a word should outweigh what all inputs have in common
                parameter.normal_(0, 1 if layer_name.endswith("word_embeddings") else 0.3)


def _export(module: nn.Module, network: Network) -> onnx.ModelProto:
    # Exporters take a size of one, or a mask that hides nothing, for a constant.
    if network.sample_shape is None:
        ids = torch.randint(1000, 30000, (2, 16))
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids).tril(12)}
        axes = {0: "batch", 1: "length"}
    else:
        inputs = {"input": torch.randn(2, *network.sample_shape)}
        axes = {0: "batch"}
    arguments = (module.eval().requires_grad_(False), tuple(inputs.values()))
    names = {"input_names": list(inputs), "output_names": ["output"]}
    if network.torchscript:
        file = io.BytesIO()
        symbolic = dict.fromkeys([*inputs, "output"], axes)
        torch.onnx.export(
            *arguments, file, **names, dynamo=False, opset_version=17, dynamic_axes=symbolic
        )
        return onnx.load_from_string(file.getvalue())
    program = torch.onnx.export(
        *arguments, **names, dynamic_shapes=[axes] * len(inputs), verbose=False
    )
    model: onnx.ModelProto = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Python stack traces, which outweigh the graph
    return model
