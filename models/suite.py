"""The benchmark suite's further networks, as PyTorch modules: see `catalog.SUITE`."""

import itertools

import torch
import torchvision
import transformers
from torch import nn

from models.architectures import Outputs


class Recurrent(nn.Module):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x)[0]


class Text(nn.Module):
    """A Transformers model's last hidden state."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=mask)[0]


class VaeDecoder(nn.Module):
    """Stable Diffusion 1.5's."""

    def __init__(self) -> None:
        import diffusers  # only these two need it

        super().__init__()
        vae = diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
        )
        self.layers = nn.Sequential(vae.post_quant_conv, vae.decoder)

    def forward(self, latent: torch.Tensor) -> torch.Tensor:
        return self.layers(latent)


class Denoiser(nn.Module):
    """Stable Diffusion 1.5's U-Net."""

    def __init__(self) -> None:
        import diffusers

        super().__init__()
        self.model = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)

    def forward(self, x: torch.Tensor, time: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        return self.model(x, time, text, return_dict=False)[0]


class VolumeUNet(nn.Module):
    """A 3-D U-Net of three levels with instance norms, after nnU-Net."""

    def __init__(self) -> None:
        super().__init__()
        widths = (32, 64)
        self.stem = self.block(4, widths[0])
        self.down = nn.ModuleList(self.block(width, 2 * width, stride=2) for width in widths)
        self.enlarge = nn.ModuleList(nn.ConvTranspose3d(2 * w, w, 2, 2) for w in widths[::-1])
        self.up = nn.ModuleList(self.block(2 * width, width) for width in widths[::-1])
        self.head = nn.Conv3d(widths[0], 4, 1)

    @staticmethod
    def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        layers = []
        for channels, step in ((inputs, stride), (outputs, 1)):
            layers.append(nn.Conv3d(channels, outputs, 3, step, padding=1))
            layers += [nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU()]
        return nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x)
        skips = []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for enlarge, up in zip(self.enlarge, self.up, strict=True):
            x = up(torch.cat([skips.pop(), enlarge(x)], 1))
        return self.head(x)


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = torchvision.models.get_model("deeplabv3_resnet50", weights_backbone=None)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)["out"]


class Detector(nn.Module):
    """FCOS up to its scores and boxes, before they are suppressed."""

    def __init__(self) -> None:
        super().__init__()
        model = torchvision.models.get_model("fcos_resnet50_fpn", weights_backbone=None)
        self.backbone, self.head = model.backbone, model.head

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat(list(self.head(list(self.backbone(x).values())).values()), 2)


class Recommender(nn.Module):
    """Naumov and others' DLRM, with the sizes of its Criteo model and one small table."""

    FIELDS, WIDTH = 26, 128

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(100_000, self.WIDTH)
        pairs = torch.tril_indices(self.FIELDS + 1, self.FIELDS + 1, -1)
        self.register_buffer("pairs", pairs[0] * (self.FIELDS + 1) + pairs[1])
        self.bottom = self.layers(13, 512, 256, self.WIDTH)
        self.top = self.layers(self.WIDTH + pairs.shape[1], 1024, 1024, 512, 256)
        self.head = nn.Linear(256, 1)

    @staticmethod
    def layers(*widths: int) -> nn.Module:
        pairs = itertools.pairwise(widths)
        return nn.Sequential(*(it for pair in pairs for it in (nn.Linear(*pair), nn.ReLU())))

    def forward(self, numbers: torch.Tensor, input_ids: torch.Tensor) -> torch.Tensor:
        dense = self.bottom(numbers)
        fields = torch.cat([dense[:, None], self.table(input_ids)], 1)
        products = (fields @ fields.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.head(self.top(torch.cat([dense, products], 1))).sigmoid()


def untrained(name: str) -> nn.Module:
    match name:
        case "sd_vae_decoder":
            return VaeDecoder()
        case "sd_unet":
            return Denoiser()
        case "unet3d":
            return VolumeUNet()
        case "lstm":
            return Recurrent(nn.LSTM(256, 512, 2, batch_first=True, bidirectional=True))
        case "gru":
            return Recurrent(nn.GRU(128, 256, 3, batch_first=True))
        case "resnext50":
            return torchvision.models.get_model("resnext50_32x4d")
        case "r3d":
            return torchvision.models.get_model("r3d_18")
        case "deeplabv3":
            return Segmenter()
        case "fcos":
            return Detector()
        case "dlrm":
            return Recommender()
        case "gpt2_prefill":
            return Text(transformers.GPT2Model(transformers.GPT2Config(use_cache=False)))
        case "t5_small_encoder":
            return Text(transformers.T5EncoderModel(transformers.T5Config()))
        case "wav2vec2_base":
            return Outputs(transformers.Wav2Vec2Model(transformers.Wav2Vec2Config()))
    raise ValueError(f"no architecture is called {name}")
