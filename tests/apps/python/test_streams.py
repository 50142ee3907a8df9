"""Ordering against PyTorch's streams, on an NVIDIA GPU. A run that does not wait reads zeros."""

import numpy as np
import pytest

import smalti
from tests.apps.python.small_models import serialised

if "cuda:0" not in smalti.devices():
    pytest.skip("there is no NVIDIA GPU", allow_module_level=True)
torch = pytest.importorskip("torch")

CUDA = "CUDAExecutionProvider"
CYCLES = 500_000_000  # A good part of a second
MODELS = {
    "one_graph": "(float[1024] x) => (float[1024] y) { y = Add(x, x) }",
    "segments": """(float[1024] x) => (float[1024] y) <int64 first = {0}> {
        s = SequenceConstruct(x, x)  z = SequenceAt(s, first)  y = Add(z, x) }""",
}
each_model = pytest.mark.parametrize("model", MODELS)


class Bound:
    """A session that has run once, on the addresses of two tensors, and a stream that is busy."""

    def __init__(self, model: str, gives_stream: bool) -> None:
        self.stream = torch.cuda.Stream()
        settings = {"user_compute_stream": str(self.stream.cuda_stream)} if gives_stream else {}
        self.session = smalti.InferenceSession(serialised(MODELS[model]), None, [(CUDA, settings)])
        self.x, self.y = torch.zeros(1024, device="cuda"), torch.zeros(1024, device="cuda")
        self.binding = self.session.io_binding()
        self.binding.bind_input("x", "cuda", 0, np.float32, [1024], self.x.data_ptr())
        self.binding.bind_output("y", "cuda", 0, np.float32, [1024], self.y.data_ptr())
        self.run()  # Compiling and allocating would wait for the GPU
        with torch.cuda.stream(self.stream):
            torch.cuda._sleep(CYCLES)
            self.y.fill_(-1)
            self.x.fill_(3)

    def run(self) -> None:
        self.session.run_with_iobinding(self.binding)

    def check(self) -> None:
        with torch.cuda.stream(self.stream):
            assert self.y.tolist() == [6] * 1024


@each_model
def test_a_run_follows_the_users_stream(model: str) -> None:
    bound = Bound(model, gives_stream=True)
    bound.run()
    bound.check()
    reported = bound.session.get_provider_options()[CUDA]["user_compute_stream"]
    assert reported == str(bound.stream.cuda_stream)


@each_model
def test_synchronize_inputs_waits_for_every_stream(model: str) -> None:
    bound = Bound(model, gives_stream=False)
    bound.binding.synchronize_inputs()
    assert bound.stream.query()
    bound.run()
    bound.check()


def test_synchronize_outputs_waits_for_every_stream() -> None:
    bound = Bound("one_graph", gives_stream=False)
    bound.binding.synchronize_outputs()
    assert bound.stream.query()


def test_a_providers_precision_is_obeyed() -> None:
    text = "(float[128,256] a, float[256,128] b) => (float[128,128] y) { y = MatMul(a, b) }"
    feed = {"a": np.full((128, 256), 1 + 2**-12, "f4"), "b": np.ones((256, 128), "f4")}
    for enabled, total in [(False, 256.0625), (True, 256)]:
        provider = "TensorrtExecutionProvider", {"trt_fp16_enable": enabled}
        session = smalti.InferenceSession(serialised(text), providers=[provider])
        assert (session.run(None, feed)[0] == total).all()
