"""The networks that the zoo knows by name, and where it keeps them."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from models.samples import DataSet

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "smalti"
MODELS = CACHE / "models"
WEIGHTLESS = CACHE / "weightless"
WHEELS = CACHE / "wheels"

RANDOM_SUFFIX = "-random"


@dataclass(frozen=True)
class HubFile:
    """An ONNX file in a Hugging Face repository."""

    repository: str
    file: str


@dataclass(frozen=True)
class WheelFile:
    """An ONNX file inside a Python package."""

    requirement: str
    file: str


@dataclass(frozen=True)
class Light:
    """One of the weightless networks among ONNX's own tests."""

    name: str


@dataclass(frozen=True)
class Export:
    """A case of `architectures.trained`, with the weights of a Hugging Face repository."""

    repository: str
    # By PyTorch's older, tracing exporter rather than by the default one.
    torchscript: bool = False


@dataclass(frozen=True)
class Part:
    """The nodes of another network between some of its values, fed with what they are there."""

    whole: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Altered:
    """Another network, some of whose values go through more operators, each with a constant."""

    whole: str
    steps: dict[str, tuple[tuple[str, float | None], ...]]


@dataclass(frozen=True)
class Network:
    """A published network, and the inputs that it is tested on."""

    source: HubFile | WheelFile | Light | Export | Altered
    data_sets: tuple[DataSet, ...]


@dataclass(frozen=True)
class Architecture:
    """A case of `architectures.untrained` or `suite.untrained`."""

    # The shape of one sample of the float input; None for a network that takes tokens and a mask.
    sample_shape: tuple[int, ...] | None
    torchscript: bool = False
    more_inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)
    large: bool = False  # for one ONNX message
    # In each eager run under PyTorch, which a CUDA graph then cannot hold.
    copies_from_host: bool = False

    @property
    def samples(self) -> dict[str, tuple[int, ...]]:
        """The shape of one sample of each input, unless they are tokens and a mask."""
        return {"input": self.sample_shape, **self.more_inputs} if self.sample_shape else {}


def _sizes(dimensions: str, *rows: tuple[int, ...]) -> tuple[DataSet, ...]:
    return tuple(dict(zip(dimensions.split(), row, strict=True)) for row in rows)


IMAGE = (3, 224, 224)
BATCHES = _sizes("batch", (1,), (2,))
_TOKEN_SIZES = ((1, 128), (3, 37), (1, 7), (2, 200))
TOKENS = _sizes("batch length", *_TOKEN_SIZES)

_SILERO = "silero-vad==6.3"
_RAPIDOCR = "rapidocr==3.10.0"
_LIGHT = (
    "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19 "
    "zfnet512"
)


def _silero(batch: int, samples: int, rate: int) -> DataSet:
    return {"input": (batch, samples), "state": (2, batch, 128), "sr": np.array(rate)}


def _piper(phonemes: int) -> DataSet:
    return {
        "input": np.random.default_rng(0).integers(14, 130, (1, phonemes)),
        "input_lengths": np.array([phonemes]),
        "scales": np.array([0, 1, 0]),  # noise, length, noise of durations
    }


def _kokoro(phonemes: int) -> DataSet:
    random = np.random.default_rng(0)
    return {
        "input_ids": np.pad(random.integers(43, 69, phonemes), 1)[None],
        "style": random.normal(0, 0.02, (1, 256)),
        "speed": np.ones(1),
    }


# Kokoro's vocoder reads the phases of a spectrum, many of whose bins hold only rounding errors. So
# it is compared in parts that leave the phases out, and whole with the phases made steady.
_PITCH = "/decoder/decoder/Unsqueeze_output_0"
_FEATURES = "/decoder/decoder/decode.3/Div_4_output_0"
_SPECTRUM = "/decoder/decoder/generator/Transpose_3_output_0"
_REAL_PART = "/decoder/decoder/generator/Gather_4_output_0"
_POLAR_SPECTRUM = "/decoder/decoder/generator/Concat_3_output_0"
_STEADYING: dict[str, tuple[tuple[str, float | None], ...]] = {
    _PITCH: (("Div", 16), ("Round", None), ("Mul", 16)),
    _REAL_PART: (("Add", 2),),
}

PARTS = {
    "kokoro_prosody": Part("kokoro", ("input_ids", "style", "speed"), (_PITCH, _FEATURES)),
    "kokoro_excitation": Part("kokoro", (_PITCH,), (_SPECTRUM,)),
    "kokoro_vocoder": Part("kokoro", ("style", _FEATURES, _POLAR_SPECTRUM), ("waveform",)),
}

PUBLISHED = {
    "all-MiniLM-L6-v2": Network(
        HubFile("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        _sizes("batch_size sequence_length", *_TOKEN_SIZES),
    ),
    "piper": Network(
        HubFile("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        (_piper(40), _piper(13)),
    ),
    "kokoro": Network(
        HubFile("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
        (_kokoro(12), _kokoro(5)),
    ),
    "kokoro_steady": Network(Altered("kokoro", _STEADYING), (_kokoro(12), _kokoro(5))),
    "silero_vad": Network(
        WheelFile(_SILERO, "silero_vad/data/silero_vad.onnx"),
        (_silero(1, 576, 16000), _silero(3, 288, 8000)),
    ),
    "silero_vad_16k": Network(
        WheelFile(_SILERO, "silero_vad/data/silero_vad_16k_op15.onnx"),
        (_silero(1, 576, 16000), _silero(3, 576, 16000)),
    ),
    "silero_vad_sequence": Network(
        WheelFile(_SILERO, "silero_vad/data/silero_vad_16k_sequence.onnx"),
        _sizes("sequence_length", (100,), (7,)),
    ),
    "rapidocr_detector": Network(
        WheelFile(_RAPIDOCR, "rapidocr/models/PP-OCRv6_det_small.onnx"),
        ({"x": (1, 3, 320, 480)}, {"x": (2, 3, 96, 160)}),
    ),
    "rapidocr_classifier": Network(
        WheelFile(_RAPIDOCR, "rapidocr/models/ch_ppocr_mobile_v2.0_cls_mobile.onnx"),
        ({"x": (1, 3, 48, 192)}, {"x": (3, 3, 48, 100)}),
    ),
    "rapidocr_recogniser": Network(
        WheelFile(_RAPIDOCR, "rapidocr/models/PP-OCRv6_rec_small.onnx"),
        ({"x": (1, 3, 48, 320)}, {"x": (2, 3, 48, 135)}),
    ),
    "magika": Network(
        WheelFile("magika==1.0.3", "magika/models/standard_v3_3/model.onnx"),
        ({"bytes": (1, 2048)}, {"bytes": (3, 2048)}),
    ),
    **{f"light_{name}": Network(Light(name), ({},)) for name in _LIGHT.split()},
    "resnet18": Network(Export("timm/resnet18.a1_in1k", torchscript=True), BATCHES),
    "resnet50": Network(Export("timm/resnet50.a1_in1k", torchscript=True), BATCHES),
    "vit_b16": Network(Export("google/vit-base-patch16-224"), BATCHES),
    "distilbert": Network(Export("distilbert/distilbert-base-uncased", torchscript=True), TOKENS),
    "dinov2": Network(
        Export("facebook/dinov2-small", torchscript=True),
        _sizes("batch height width", (1, 224, 224), (2, 98, 154)),
    ),
    "detr": Network(
        Export("facebook/detr-resnet-50", torchscript=True),
        _sizes("batch height width", (1, 320, 416), (2, 150, 201)),
    ),
    "gpt2": Network(
        Export("openai-community/gpt2"),
        _sizes("batch length past total", (1, 1, 63, 64), (1, 32, 0, 32), (2, 3, 17, 20)),
    ),
    "smollm2": Network(
        Export("HuggingFaceTB/SmolLM2-135M-Instruct", torchscript=True),
        _sizes("batch length past total", (1, 1, 63, 64), (2, 3, 17, 20)),
    ),
    "t5_encoder": Network(Export("google-t5/t5-small", torchscript=True), TOKENS[:2]),
    "flan_t5_encoder": Network(Export("google/flan-t5-small", torchscript=True), TOKENS),
    "t5_decoder": Network(
        Export("google-t5/t5-small", torchscript=True),
        _sizes("batch length past source", (1, 1, 31, 128), (2, 3, 5, 37)),
    ),
    "whisper_encoder": Network(Export("openai/whisper-tiny", torchscript=True), BATCHES),
    "whisper_decoder": Network(
        Export("openai/whisper-tiny"), _sizes("batch length past", (1, 1, 31), (2, 3, 5))
    ),
    "wav2vec2": Network(
        Export("facebook/wav2vec2-base-960h", torchscript=True),
        _sizes("batch samples", (1, 32000), (2, 9001)),
    ),
}

# In the zoo these are called NAME-random.
ARCHITECTURES = {
    "bert2_dynamo": Architecture(None),
    "bert2_torchscript": Architecture(None, torchscript=True),
    "resnet50": Architecture(IMAGE, torchscript=True),
    "efficientnet_b0": Architecture(IMAGE, torchscript=True),
    "mobilenet_v3_large": Architecture(IMAGE, torchscript=True),
    "vit_b16": Architecture(IMAGE),
    "bert": Architecture(None),
    "minilm": Architecture(None),
    "whisper_small_encoder": Architecture((80, 3000)),
    "convnext_tiny": Architecture(IMAGE),
    "swin_tiny": Architecture(IMAGE),
    "unet": Architecture((3, 256, 256)),
}

# Only the benchmark runs these.
SUITE = {
    "sd_vae_decoder": Architecture((4, 64, 64)),
    "sd_unet": Architecture((4, 64, 64), more_inputs={"time": (), "text": (77, 768)}, large=True),
    "unet3d": Architecture((4, 128, 128, 128), torchscript=True),
    "lstm": Architecture((200, 256), torchscript=True),
    "gru": Architecture((500, 128), torchscript=True),
    "resnext50": Architecture(IMAGE, torchscript=True),
    "r3d": Architecture((3, 16, 112, 112), torchscript=True),
    "deeplabv3": Architecture((3, 520, 520), torchscript=True),
    "fcos": Architecture((3, 640, 640), torchscript=True),
    "dlrm": Architecture((13,), torchscript=True, more_inputs={"input_ids": (26,)}),
    "gpt2_prefill": Architecture(None),
    "t5_small_encoder": Architecture(None),
    "wav2vec2_base": Architecture((160_000,)),
}
# The third of the suite that was chosen after the kernels had been tuned.
LATE = {
    "densenet121": Architecture(IMAGE, torchscript=True),
    "mobilevit_s": Architecture((3, 256, 256), torchscript=True),
    "segformer_b2": Architecture((3, 512, 512)),
    "detr_r50": Architecture((3, 640, 640)),
    "depth_anything_s": Architecture((3, 518, 518)),
    "timesformer": Architecture((8, 3, 224, 224)),
    "hifigan": Architecture((400, 80), torchscript=True),
    "conformer": Architecture((500, 160)),
    "modernbert": Architecture(None),
    "deberta_v3": Architecture(None, copies_from_host=True),
    "qwen2_prefill": Architecture(None, large=True),
}
UNTRAINED = ARCHITECTURES | SUITE | LATE

# Published networks that also come as NAME-random: the same graph, with weights of the same spread.
STRIPPED = [
    "distilbert",
    "dinov2",
    "gpt2",
    "t5_encoder",
    "whisper_encoder",
    "whisper_decoder",
    "wav2vec2",
]

NAMES = [*PUBLISHED, *PARTS, *(name + RANDOM_SUFFIX for name in [*ARCHITECTURES, *STRIPPED])]


def data_sets(name: str) -> tuple[DataSet, ...]:
    """Those of one of `NAMES` that is not a part."""
    stem = name.removesuffix(RANDOM_SUFFIX)
    if name in PUBLISHED or stem in STRIPPED:
        return PUBLISHED[stem].data_sets
    return TOKENS if ARCHITECTURES[stem].sample_shape is None else BATCHES


def tolerance(name: str) -> float:
    """The largest relative L2 error in float32. Trained weights amplify rounding more."""
    return 1e-4 if name.endswith(RANDOM_SUFFIX) else 1e-3
