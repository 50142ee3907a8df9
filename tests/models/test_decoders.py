"""Real networks with states on the CPU, beside ONNX Runtime, which is handed each state back."""

import itertools

import numpy as np
import pytest

import smalti
from models import reference
from tests.models.test_networks import fetch

TOKENS = 64


def test_silero_hears_a_stream_as_onnx_runtime_does() -> None:
    model = fetch("silero_vad") / "model.onnx"
    session = smalti.InferenceSession(model, device="cpu", state={"state": "stateN"})
    peer = reference.open_session(model)
    state = np.zeros((2, 2, 128), np.float32)
    for chunk in np.random.default_rng(0).normal(0, 0.3, (6, 2, 576)).astype(np.float32):
        inputs = {"input": chunk, "sr": np.array(16000)}
        speech, state = peer.run(None, {**inputs, "state": state})
        assert reference.relative_l2(session.run(None, inputs)[0], speech) < 1e-3
    assert reference.relative_l2(session.read_state("state"), state) < 1e-4


@pytest.mark.full
@pytest.mark.parametrize("name", ["gpt2", "smollm2"])
def test_greedy_text_is_onnx_runtimes(name: str) -> None:
    from models.examples import generate  # needs PyTorch

    model = fetch(name) / "model.onnx"
    prompt = [504, 3575, 282, 4649, 314, 253]
    session = smalti.InferenceSession(model, device="cpu", state=generate.ZOO_STATE)
    ours = list(itertools.islice(generate.greedy(session, prompt), TOKENS))

    peer = reference.open_session(model)
    ports = peer.get_inputs()[2:]
    cache = [np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in ports]
    text, new = list(prompt), prompt
    for _ in range(TOKENS):
        inputs = {"input_ids": np.array([new]), "attention_mask": np.ones((1, len(text)), np.int64)}
        past = {port.name: tensor for port, tensor in zip(ports, cache, strict=True)}
        logits, *cache = peer.run(None, inputs | past)
        new = [int(logits[0, -1].argmax())]
        text += new
    assert ours == text[len(prompt) :]
    assert len(set(ours)) > 8
