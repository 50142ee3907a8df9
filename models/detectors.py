"""Object detectors of random weights that end in non-maximum suppression, for any image size."""

import io

import onnx
import torch
import torchvision
from torch import nn

CLASSES, BINS, STRIDES = 80, 16, (8, 16, 32)
MOST_DETECTIONS = 100


def _conv(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class _Stage(nn.Module):
    """Half of the channels go through residual blocks, and every block's result is kept."""

    def __init__(self, inputs: int, outputs: int, blocks: int = 1) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = _conv(inputs, outputs), _conv((2 + blocks) * half, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(_conv(half, half, 3), _conv(half, half, 3)) for _ in range(blocks)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Yolo(nn.Module):
    """With the layers and the widths of YOLOv8n. The image's sides are multiples of 32."""

    def __init__(self) -> None:
        super().__init__()
        sizes = ((16, 32, 1), (32, 64, 2), (64, 128, 2), (128, 256, 1))
        self.stem = _conv(3, 16, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_conv(inputs, outputs, 3, 2), _Stage(outputs, outputs, blocks))
            for inputs, outputs, blocks in sizes
        )
        self.narrow, self.widen = _conv(256, 128), _conv(512, 256)
        self.upward = nn.ModuleList([_Stage(384, 128), _Stage(192, 64)])
        self.shrink = nn.ModuleList([_conv(64, 64, 3, 2), _conv(128, 128, 3, 2)])
        self.downward = nn.ModuleList([_Stage(192, 128), _Stage(384, 256)])
        self.box_heads, self.class_heads = (
            nn.ModuleList(
                nn.Sequential(
                    _conv(it, width, 3), _conv(width, width, 3), nn.Conv2d(width, width, 1)
                )
                for it in (64, 128, 256)
            )
            for width in (4 * BINS, CLASSES)
        )

    def pyramid(self, image: torch.Tensor) -> list[torch.Tensor]:
        levels = [self.stem(image)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        pooled = [self.narrow(levels.pop())]
        for _ in range(3):
            pooled.append(nn.functional.max_pool2d(pooled[-1], 5, 1, 2))
        coarse = [self.widen(torch.cat(pooled, 1))]
        for stage in self.upward:
            larger = nn.functional.interpolate(coarse[-1], scale_factor=2.0)
            coarse.append(stage(torch.cat([larger, levels.pop()], 1)))
        fine = [coarse.pop()]
        for shrink, stage in zip(self.shrink, self.downward, strict=True):
            fine.append(stage(torch.cat([shrink(fine[-1]), coarse.pop()], 1)))
        return fine

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        all_boxes, all_logits = [], []
        for level, features in enumerate(self.pyramid(image)):
            bins = self.box_heads[level](features).reshape(4, BINS, -1).softmax(1)
            reach = (bins * torch.arange(BINS)[:, None]).sum(1).T
            lines, columns = (torch.arange(it) + 0.5 for it in features.shape[2:])
            y, x = torch.meshgrid(lines, columns, indexing="ij")
            centres = torch.stack([x, y], -1).reshape(-1, 2)
            corners = torch.cat([centres - reach[:, :2], centres + reach[:, 2:]], 1)
            all_boxes.append(corners * STRIDES[level])
            all_logits.append(self.class_heads[level](features).reshape(CLASSES, -1).T)
        scores, classes = torch.cat(all_logits).sigmoid().max(1)
        likely = scores > 0.25
        boxes, scores, classes = torch.cat(all_boxes)[likely], scores[likely], classes[likely]
        kept = torchvision.ops.nms(boxes + classes[:, None] * 4096, scores, 0.45)[:MOST_DETECTIONS]
        return boxes[kept], scores[kept], classes[kept]


def _settle(module: nn.Module) -> nn.Module:
    """Sets each batch norm's statistics from noise, so that activations neither die nor grow."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum, layer.eps = 1, 1e-2
    module.train()
    images = torch.rand(4, 3, 320, 320)
    with torch.no_grad():
        if isinstance(module, Yolo):
            module(images[:1])
        else:
            module.backbone(module.transform(list(images))[0].tensors)
    return module.eval()


def export(name: str) -> onnx.ModelProto:
    """`yolo` takes [1, 3, height, width], and `faster_rcnn` [3, height, width]."""
    torch.manual_seed(0)
    if name == "yolo":
        module, example = Yolo(), torch.rand(1, 3, 320, 256)
        for head in module.class_heads:
            nn.init.normal_(head[-1].weight, 0, 0.08)
            nn.init.constant_(head[-1].bias, -5)
    else:
        module = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
            weights_backbone=None
        )
        nn.init.normal_(module.roi_heads.box_predictor.cls_score.weight, 0, 0.5)
        example = [torch.rand(3, 320, 256)]
    file, first = io.BytesIO(), 2 if name == "yolo" else 1
    torch.onnx.export(
        _settle(module),
        (example,),
        file,
        input_names=["image"],
        dynamic_axes={"image": {first: "height", first + 1: "width"}},
        dynamo=False,
        opset_version=17,
    )
    return onnx.load_from_string(file.getvalue())
