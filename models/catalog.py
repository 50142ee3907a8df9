"""The networks that the zoo knows by name, and where it keeps them."""

import os
from dataclasses import dataclass
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "smalti"
MODELS = CACHE / "models"
WEIGHTLESS = CACHE / "weightless"

RANDOM_SUFFIX = "-random"


@dataclass(frozen=True)
class Network:
    """How a network is fed and how it becomes an ONNX file."""

    # The shape of one sample of the float input; None for a network that takes tokens and a mask.
    sample_shape: tuple[int, ...] | None
    # The Hugging Face repository of its trained weights; None where the weights are random.
    repository: str | None = None
    # The file in that repository, if it is ONNX already and so needs no export.
    onnx_file: str | None = None
    # Exported by PyTorch's older, tracing exporter rather than by the default one.
    torchscript: bool = False


IMAGE = (3, 224, 224)

PUBLISHED = {
    "all-MiniLM-L6-v2": Network(None, "Xenova/all-MiniLM-L6-v2", onnx_file="onnx/model.onnx"),
    "resnet18": Network(IMAGE, "timm/resnet18.a1_in1k", torchscript=True),
    "resnet50": Network(IMAGE, "timm/resnet50.a1_in1k", torchscript=True),
    "vit_b16": Network(IMAGE, "google/vit-base-patch16-224"),
}

# In the zoo these are called NAME-random.
ARCHITECTURES = {
    "bert2_dynamo": Network(None),
    "bert2_torchscript": Network(None, torchscript=True),
    "resnet50": Network(IMAGE, torchscript=True),
    "efficientnet_b0": Network(IMAGE, torchscript=True),
    "vit_b16": Network(IMAGE),
    "bert": Network(None),
    "minilm": Network(None),
    "whisper_small_encoder": Network((80, 3000)),
    "convnext_tiny": Network(IMAGE),
    "swin_tiny": Network(IMAGE),
    "unet": Network((3, 256, 256)),
}

NAMES = [*PUBLISHED, *(name + RANDOM_SUFFIX for name in ARCHITECTURES)]
