"""Times one case under PyTorch, with inputs and outputs on the GPU.

    python -m models.benchmark.pytorch_worker CASE LOCK_FILE fp16|fp32 PEER...

`eager` is cuDNN and cuBLAS with batch norms folded and channels last, `fused` is cuDNN's
convolution + bias + add + ReLU kernels (ResNet-50 alone), and `compiled` is torch.compile. In fp32
they have TF32 off, and `tf32` is `eager` with it on. All are replayed from a CUDA graph, so no
Python is in the figure. It prints "PEER MILLISECONDS" for each.
"""

import contextlib
import fcntl
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn
from torch._inductor.runtime.benchmarking import benchmarker
from torch.fx.experimental.optimization import fuse

from models import architectures, catalog, export
from models.benchmark.cases import Case

Forward = Callable[..., torch.Tensor]

ROUNDS = 15
REPLAYS = 20
LONGEST_ROUND_MS = 40


class GpuLock:
    """A re-entrant lock between workers, which keeps any two measurements apart."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.depth = 0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self.path.open("w") as file:
            if self.depth == 0:
                fcntl.flock(file, fcntl.LOCK_EX)
            self.depth += 1
            try:
                yield
            finally:
                self.depth -= 1


def build(case: Case) -> tuple[nn.Module, list[torch.Tensor]]:
    """The float32 module and its inputs, on the CPU."""
    module = export.untrained(case.architecture).eval()
    if case.architecture in ("resnet50", "efficientnet_b0", "resnext50", "r3d"):
        module = fuse(module)
    samples = catalog.UNTRAINED[case.architecture].samples or {"input_ids": (case.length,)}
    inputs = [
        torch.randint(1000, 30000, (case.batch, *shape))
        if name == "input_ids"
        else torch.randn(case.batch, *shape)
        for name, shape in samples.items()
    ]
    # The peer is spared the mask, or its expansion: one of rank four goes straight to attention.
    if isinstance(module, architectures.Bert):
        inputs.append(torch.ones(case.batch, 1, 1, case.length, dtype=torch.bool))
    return module, inputs


def to_gpu(
    module: nn.Module, inputs: list[torch.Tensor], dtype: torch.dtype
) -> tuple[nn.Module, list[torch.Tensor]]:
    module = module.to("cuda", dtype)
    inputs = [x.to("cuda", dtype) if x.is_floating_point() else x.cuda() for x in inputs]
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(inputs[0].dim())
    if layout and any(it.dim() == inputs[0].dim() for it in module.parameters()):
        module = module.to(memory_format=layout)
        inputs[0] = inputs[0].contiguous(memory_format=layout)
    return module, inputs


def cudnn_fused_resnet(net: nn.Module) -> Forward:
    def conv(layer: nn.Conv2d, x: torch.Tensor, skip: torch.Tensor | None = None) -> torch.Tensor:
        geometry = (layer.stride, layer.padding, layer.dilation, 1)
        if skip is None:
            return torch.cudnn_convolution_relu(x, layer.weight, layer.bias, *geometry)
        return torch.cudnn_convolution_add_relu(x, layer.weight, skip, 1.0, layer.bias, *geometry)

    def forward(x: torch.Tensor) -> torch.Tensor:
        x = net.maxpool(conv(net.conv1, x))
        for stage in (net.layer1, net.layer2, net.layer3, net.layer4):
            for block in stage.children():
                skip = block.downsample.get_submodule("0")(x) if hasattr(block, "downsample") else x
                x = conv(block.conv3, conv(block.conv2, conv(block.conv1, x)), skip)
        return net.fc(x.mean((2, 3)))

    return forward


def compiled(architecture: str, module: nn.Module, inputs: list[torch.Tensor]) -> Forward:
    # Autotuning EfficientNet, or Triton's convolutions for ResNet-50, takes over nine minutes. The
    # other networks with as many distinct layers are compiled without it too.
    untuned = (
        "efficientnet_b0",
        "convnext_tiny",
        "swin_tiny",
        "unet",
        *catalog.SUITE,
        *catalog.LATE,
    )
    options = {
        "freezing": True,
        "max_autotune": architecture not in untuned,
        "max_autotune_conv_backends": "ATEN" if architecture == "resnet50" else "ATEN,TRITON",
    }
    forward: Forward = torch.compile(module, dynamic=False, options=options)
    forward(*inputs)
    return forward


def replay_ms(forward: Forward, inputs: list[torch.Tensor]) -> float:
    """The median over rounds of the mean of back-to-back graph replays."""
    for _ in range(3):
        forward(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        forward(*inputs)

    def round_ms(replays: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end) / replays)

    replays = min(REPLAYS, math.ceil(LONGEST_ROUND_MS / round_ms(1)))
    return statistics.median(round_ms(replays) for _ in range(ROUNDS))


def allow_tf32(allowed: bool) -> None:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed


def main(case: Case, lock: GpuLock, precision: str, peers: list[str]) -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(2)
    torch.backends.cudnn.benchmark = True
    allow_tf32(False)
    benchmarker.benchmark_gpu = lock.held()(benchmarker.benchmark_gpu)  # the autotuner's timings
    module, inputs = build(case)
    with lock.held():
        module, inputs = to_gpu(module, inputs, torch.half if precision == "fp16" else torch.float)

    def report(peer: str, forward: Forward) -> None:
        allow_tf32(peer == "tf32")
        with lock.held():
            print(peer, replay_ms(forward, inputs), flush=True)
            torch.cuda.empty_cache()
        allow_tf32(False)

    for peer in ("eager", "tf32"):
        if peer in peers and not catalog.UNTRAINED[case.architecture].copies_from_host:
            report(peer, module)
    if "fused" in peers and case.architecture == "resnet50":
        report("fused", cudnn_fused_resnet(module))
    if "compiled" in peers:
        report("compiled", compiled(case.architecture, module, inputs))


if __name__ == "__main__":
    main(Case.parse(sys.argv[1]), GpuLock(Path(sys.argv[2])), sys.argv[3], sys.argv[4:])
