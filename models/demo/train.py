"""Trains the demo's classifier and rewrites shapes.onnx, labels.txt and sample.png.

python -m models.demo.train
"""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from models.demo import shapes

FOLDER = Path(__file__).parent
SIZE = 32
BATCH = 64
STEPS = 1000


def network() -> nn.Sequential:
    def layer(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(
        *layer(3, 16, 1),
        *layer(16, 32, 2),
        *layer(32, 48, 2),
        *layer(48, 64, 2),
        *layer(64, 64, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, len(shapes.SHAPES)),
    )


def examples(count: int, random: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    names = list(shapes.SHAPES)
    labels = random.integers(len(names), size=count)
    pictures = np.stack([shapes.draw(names[label], SIZE, random) for label in labels])
    return torch.from_numpy(pictures), torch.from_numpy(labels)


def main() -> None:
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=STEPS)
    for _ in range(STEPS):
        pictures, labels = examples(BATCH, random)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pictures), labels).backward()
        optimizer.step()
        schedule.step()

    classifier = model.append(nn.Softmax(1)).eval()
    pictures, labels = examples(2000, random)
    accuracy = (classifier(pictures).argmax(1) == labels).float().mean()
    print(f"{accuracy:.1%} of {len(labels)} fresh pictures are classified correctly")
    torch.onnx.export(
        classifier,
        (pictures[:1],),
        FOLDER / "shapes.onnx",
        input_names=["image"],
        output_names=["probabilities"],
        opset_version=17,
        dynamo=False,  # the default exporter writes local paths into the file
    )
    (FOLDER / "labels.txt").write_text("".join(f"{name}\n" for name in shapes.SHAPES))
    shapes.sample().save(FOLDER / "sample.png", optimize=True)


if __name__ == "__main__":
    main()
