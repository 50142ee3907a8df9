"""The zoo's networks as PyTorch modules, shared by the exporter and the PyTorch peers."""

from dataclasses import dataclass

import timm
import torch
import torchvision
import transformers
from torch import nn
from transformers.models.whisper.modeling_whisper import WhisperEncoder

# By the inputs' names. A string is a symbolic dimension.
Shapes = dict[str, tuple[int | str, ...]]

TOKENS: Shapes = dict.fromkeys(["input_ids", "attention_mask"], ("batch", "length"))


@dataclass(frozen=True)
class Signed:
    """A module with its signature."""

    module: nn.Module
    inputs: Shapes
    outputs: tuple[str, ...] = ("output",)


class Outputs(nn.Module):
    """The first outputs of a Transformers model."""

    def __init__(self, model: nn.Module, count: int = 1) -> None:
        super().__init__()
        self.model = model
        self.count = count

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.model(*inputs)[: self.count])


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
        case "resnet50" | "efficientnet_b0" | "mobilenet_v3_large":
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
            return Outputs(WhisperEncoder(config))
    raise ValueError(f"no architecture is called {name}")


class Step(nn.Module):
    """A decoder's step: the logits of new tokens, and the grown cache of keys and values.

    After the tokens come a mask, or an encoder's keys and values for each layer; then the cache.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, *rest: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self.model.config.is_encoder_decoder:
            source, past = self.cache(rest[: len(rest) // 2]), self.cache(rest[len(rest) // 2 :])
            # The encoder's output is needed for its shape alone.
            encoded = rest[0].transpose(1, 2).flatten(2)
            logits = self.model(
                decoder_input_ids=input_ids,
                encoder_outputs=(encoded,),
                past_key_values=transformers.EncoderDecoderCache(past, source),
            ).logits
        else:
            past = self.cache(rest[1:])
            logits = self.model(input_ids, attention_mask=rest[0], past_key_values=past).logits
        return logits, *(x for layer in past.layers for x in (layer.keys, layer.values))

    @staticmethod
    def cache(tensors: tuple[torch.Tensor, ...]) -> transformers.DynamicCache:
        cache = transformers.DynamicCache()
        for keys, values in zip(tensors[::2], tensors[1::2], strict=True):
            layer = transformers.DynamicLayer()
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
            cache.layers.append(layer)
        return cache


def _cache(prefix: str, layers: int, heads: int, length: int | str, width: int = 64) -> Shapes:
    names = (f"{prefix}.{i}.{kind}" for i in range(layers) for kind in ("key", "value"))
    return dict.fromkeys(names, ("batch", heads, length, width))


def _step(model: nn.Module, context: Shapes, layers: int, heads: int, width: int = 64) -> Signed:
    past = _cache("past", layers, heads, "past", width)
    inputs = {"input_ids": ("batch", "length"), **context, **past}
    return Signed(Step(model), inputs, ("logits", *_cache("present", layers, heads, "total")))


def language_model_step(model: nn.Module) -> Signed:
    """The step of any of Transformers' causal language models."""
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    mask: Shapes = {"attention_mask": ("batch", "total")}
    return _step(model, mask, config.num_hidden_layers, heads, width)


class WhisperSource(nn.Module):
    """Whisper's encoder, and from its output the keys and values of each layer of the decoder."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.model

    def forward(self, features: torch.Tensor) -> tuple[torch.Tensor, ...]:
        encoded = self.model.encoder(features)[0]
        attentions = [layer.encoder_attn for layer in self.model.decoder.layers]
        return tuple(
            project(encoded).unflatten(2, (attention.num_heads, -1)).transpose(1, 2)
            for attention in attentions
            for project in (attention.k_proj, attention.v_proj)
        )


def _whisper_context(model: nn.Module) -> Shapes:
    config = model.config
    layers, heads = config.decoder_layers, config.decoder_attention_heads
    return _cache("source", layers, heads, config.max_source_positions)


def whisper_source(model: nn.Module) -> Signed:
    features = ("batch", model.config.num_mel_bins, 2 * model.config.max_source_positions)
    return Signed(WhisperSource(model), {"input": features}, tuple(_whisper_context(model)))


def whisper_step(model: nn.Module) -> Signed:
    layers, heads = model.config.decoder_layers, model.config.decoder_attention_heads
    return _step(model, _whisper_context(model), layers, heads)


def llama_1b() -> nn.Module:
    """Llama 3.2 1B in float16. Its parameters have memory and no values."""
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).half()
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model


def trained(name: str, repository: str) -> Signed:
    """One of the exports in `catalog.PUBLISHED`."""

    def load(kind: str) -> nn.Module:
        return getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32)

    image: Shapes = {"input": ("batch", 3, 224, 224)}
    any_image: Shapes = {"input": ("batch", 3, "height", "width")}
    match name:
        case "resnet18" | "resnet50":
            return Signed(timm.create_model(f"hf-hub:{repository}", pretrained=True), image)
        case "vit_b16":
            return Signed(Outputs(load("AutoModelForImageClassification")), image)
        case "distilbert":
            return Signed(Outputs(load("AutoModel")), TOKENS)
        case "dinov2":
            return Signed(Outputs(load("AutoModel")), any_image)
        case "detr":
            return Signed(
                Outputs(load("DetrForObjectDetection"), 2), any_image, ("logits", "boxes")
            )
        case "gpt2" | "smollm2":
            return language_model_step(load("AutoModelForCausalLM"))
        case "t5_encoder" | "flan_t5_encoder":
            return Signed(Outputs(load("T5EncoderModel")), TOKENS)
        case "t5_decoder":
            return _step(load("AutoModelForSeq2SeqLM"), _cache("source", 6, 8, "source"), 6, 8)
        case "whisper_encoder":
            return Signed(Outputs(load("WhisperModel").encoder), {"input": ("batch", 80, 3000)})
        case "whisper_decoder":
            return whisper_step(load("AutoModelForSpeechSeq2Seq"))
        case "wav2vec2":
            return Signed(Outputs(load("Wav2Vec2ForCTC")), {"input": ("batch", "samples")})
    raise ValueError(f"no export is called {name}")
