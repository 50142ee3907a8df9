"""Small files under the names that listings give to the reader's own."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from pages import ROOT

from tests.apps.server.harness import TEXT_COMMAND
from tests.apps.text.decoders import write_decoder

ENCODER = """(int64[batch,length] input_ids, int64[batch,length] attention_mask)
    => (float[batch,length,64] hidden) {
  masked = Mul(input_ids, attention_mask)
  hidden = Gather(table, masked)
}"""

DECODER = """(int64[1,new] input_ids, int64[1,total] attention_mask,
    float[1,1,past,64] "past_key_values.0.key", float[1,1,past,64] "past_key_values.0.value")
    => (float[1,new,100] logits, float[1,1,total,64] "present.0.key",
        float[1,1,total,64] "present.0.value") {
  x = Gather(table, input_ids)
  mask = Cast<to = 9>(attention_mask)
  hidden, "present.0.key", "present.0.value" =
      Attention<is_causal = 1, q_num_heads = 1, kv_num_heads = 1>(
          x, x, x, mask, "past_key_values.0.key", "past_key_values.0.value")
  logits = MatMul(hidden, head)
}"""


def write_model(path: Path, graph: str, **weights: tuple[int, ...]) -> None:
    model = onnx.parser.parse_model('<ir_version: 11, opset_import: ["" : 23]> model ' + graph)
    random = np.random.default_rng(0)
    for name, shape in weights.items():
        values = random.normal(size=shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, path)


def write_stand_ins(folder: Path) -> None:
    shutil.copy(ROOT / "models/demo/shapes.onnx", folder / "model.onnx")
    np.save(folder / "input.npy", np.zeros((1, 3, 32, 32), np.float32))
    write_model(folder / "bert.onnx", ENCODER, table=(100, 64))
    write_model(folder / "decoder.onnx", DECODER, table=(100, 64), head=(64, 100))
    write_decoder(folder / "smollm2")
    (folder / "smalti-text").write_text(f'#!/bin/sh\nexec {shlex.join(TEXT_COMMAND)} "$@"\n')
    (folder / "smalti-text").chmod(0o755)  # As the wheel installs one
