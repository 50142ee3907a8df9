"""Real networks with states on the CPU, beside ONNX Runtime, which is handed each state back."""

import numpy as np
import pytest

import smalti
from models import reference
from tests.apps.python.test_generation import tokens_of, unused_tokens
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
    model = fetch(name) / "model.onnx"
    prompt = [504, 3575, 282, 4649, 314, 253]
    session = smalti.InferenceSession(model, device="cpu", state={"past.*": "present.*"})
    ours: list[int] = []
    while len(ours) < TOKENS:
        mask = np.ones((1, len(prompt + ours)), np.int64)
        feed = {"input_ids": np.array([ours[-1:] or prompt]), "attention_mask": mask}
        ours.append(int(session.run(["logits"], feed)[0][0, -1].argmax()))
    peer = reference.open_session(model)
    assert ours == reference.greedy(peer, prompt, TOKENS)
    assert len(set(ours)) > 8

    prompts = [prompt + ours[:length] for length in range(0, 32, 4)]
    limits = {"context_length": 96, "cache_tokens": 128, "max_step_tokens": 16}
    with smalti.Generator(model, device="cpu", **limits) as generator:
        sampling = smalti.Sampling(temperature=0)
        stop = unused_tokens([ours])
        requests = [
            generator.submit(it, sampling, max_tokens=32, stop_tokens=stop) for it in prompts
        ]
        expected = [ours[length : length + 32] for length in range(0, 32, 4)]
        assert tokens_of(generator, *requests) == expected
        assert generator.statistics().preemptions > 0
