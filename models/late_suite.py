"""The networks of `catalog.LATE`, as PyTorch modules."""

import timm
import torch
import torchvision
import transformers
from torch import nn

from models.architectures import Outputs
from models.suite import Text


class Detr(nn.Module):
    """Its scores and boxes."""

    def __init__(self) -> None:
        super().__init__()
        backbone = transformers.ResNetConfig(out_features=["stage4"])
        config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
        self.model = transformers.DetrForObjectDetection(config)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat(self.model(x)[:2], 2)


def untrained(name: str) -> nn.Module:
    match name:
        case "densenet121":
            return torchvision.models.get_model(name)
        case "mobilevit_s":
            return timm.create_model(name)
        case "segformer_b2":
            segformer = transformers.SegformerConfig(
                hidden_sizes=[64, 128, 320, 512],
                depths=[3, 4, 6, 3],
                decoder_hidden_size=768,
                num_labels=150,
            )
            return Outputs(transformers.SegformerForSemanticSegmentation(segformer))
        case "detr_r50":
            return Detr()
        case "depth_anything_s":
            depth = transformers.DepthAnythingConfig()
            return Outputs(transformers.DepthAnythingForDepthEstimation(depth))
        case "timesformer":
            return Outputs(transformers.TimesformerModel(transformers.TimesformerConfig()))
        case "hifigan":
            return transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig())
        case "conformer":
            conformer = transformers.Wav2Vec2BertConfig(
                hidden_size=512, num_hidden_layers=12, num_attention_heads=8, intermediate_size=2048
            )
            return Outputs(transformers.Wav2Vec2BertModel(conformer))
        case "modernbert":
            return Text(transformers.ModernBertModel(transformers.ModernBertConfig()))
        case "deberta_v3":
            deberta = transformers.DebertaV2Config(
                hidden_size=768,
                num_hidden_layers=12,
                num_attention_heads=12,
                intermediate_size=3072,
                relative_attention=True,
                position_buckets=256,
                norm_rel_ebd="layer_norm",
                share_att_key=True,
                pos_att_type=["p2c", "c2p"],
                position_biased_input=False,
            )
            return Text(transformers.DebertaV2Model(deberta))
        case "qwen2_prefill":
            qwen = transformers.Qwen2Config(
                hidden_size=896,
                intermediate_size=4864,
                num_hidden_layers=24,
                num_attention_heads=14,
                num_key_value_heads=2,
                use_cache=False,
            )
            return Text(transformers.Qwen2Model(qwen))
    raise ValueError(f"no architecture is called {name}")
