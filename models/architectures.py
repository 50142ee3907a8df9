"""The zoo's networks as PyTorch modules, shared by the exporter and the PyTorch peers."""

import timm
import torch
import torchvision
import transformers
from torch import nn
from transformers.models.whisper.modeling_whisper import WhisperEncoder


class FirstOutput(nn.Module):
    """A Transformers model that takes one tensor and returns one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0]


class Bert(nn.Module):
    """BERT-base but for the given settings; returns the last hidden state."""

    def __init__(self, **settings: int) -> None:
        super().__init__()
        self.model = transformers.BertModel(transformers.BertConfig(**settings))

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, attention_mask=attention_mask)[0]


class UNet(nn.Module):
    """Ronneberger, Fischer and Brox's U-Net, at half its width and with padded convolutions."""

    def __init__(self) -> None:
        super().__init__()
        widths = (32, 64, 128, 256)
        self.stem = self.block(3, widths[0])
        self.down = nn.ModuleList(self.block(width, 2 * width) for width in widths)
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[::-1])
        self.up = nn.ModuleList(self.block(2 * width, width) for width in widths[::-1])
        self.head = nn.Conv2d(widths[0], 8, 1)

    @staticmethod
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(outputs, outputs, 3, padding=1),
            nn.ReLU(),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x)
        skips = []
        for down in self.down:
            skips.append(x)
            x = down(nn.functional.max_pool2d(x, 2))
        for enlarge, up in zip(self.enlarge, self.up, strict=True):
            x = up(torch.cat([skips.pop(), enlarge(x)], 1))
        return self.head(x)


def untrained(name: str) -> nn.Module:
    """One of `catalog.ARCHITECTURES`, with its library's initial weights."""
    match name:
        case "resnet50" | "efficientnet_b0":
            return torchvision.models.get_model(name)
        case "vit_b16":
            return timm.create_model("vit_base_patch16_224")
        case "convnext_tiny":
            return timm.create_model("convnext_tiny")
        case "swin_tiny":
            return timm.create_model("swin_tiny_patch4_window7_224")
        case "unet":
            return UNet()
        case "bert":
            return Bert()
        case "bert2_dynamo" | "bert2_torchscript":
            return Bert(num_hidden_layers=2)
        case "minilm":
            return Bert(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
        case "whisper_small_encoder":
            config = transformers.WhisperConfig(
                d_model=768,
                encoder_layers=12,
                encoder_attention_heads=12,
                encoder_ffn_dim=3072,
                attn_implementation="sdpa",
            )
            return FirstOutput(WhisperEncoder(config))
    raise ValueError(f"no architecture is called {name}")


def trained(repository: str) -> nn.Module:
    """An image classifier with the weights of a Hugging Face repository."""
    if repository.startswith("timm/"):
        return timm.create_model(f"hf-hub:{repository}", pretrained=True)
    return FirstOutput(transformers.AutoModelForImageClassification.from_pretrained(repository))
