"""The folder of a small decoder with random weights, which has also learnt a few lines by heart.

After a cue it says that cue's line, whatever came before. After any other token, what it says
depends on all the tokens so far.
"""

import itertools
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from tests.apps.text.vocabularies import TAGGED, byte_level, write_json, write_tokenizer

LENGTH = 512
WIDTH = 16
GREETING = "Héllo, wor1d. Bye!"
# "Ã" and "©" are the two bytes of "é".
LINES = {
    "<|assistant|>": ["H", "Ã", "©", "llo,", " wor1", "d. By", "e!"],
    "@call": ["Wait.", "<call>", '\n{"name": "wea', 'ther", "arguments": {"city', '": "Rome"}}\n'],
    "@escape": ["a\x1b[2Jb"],
}
LINES["@call"].append("</call>")

_GRAPH = f"""<ir_version: 11, opset_import: ["" : 23]>
decoder (int64[b,n] input_ids,
    float[b,1,p,{WIDTH}] "past_key_values.0.key", float[b,1,p,{WIDTH}] "past_key_values.0.value")
  => (float[b,n,SIZE] logits,
      float[b,1,t,{WIDTH}] "present.0.key", float[b,1,t,{WIDTH}] "present.0.value") {{
  x = Gather(table, input_ids)  q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
  mixed, "present.0.key", "present.0.value" =
      Attention <is_causal = 1, q_num_heads = 1, kv_num_heads = 1>
      (q, k, v, "", "past_key_values.0.key", "past_key_values.0.value")
  hidden = Add(x, mixed)  guessed = MatMul(hidden, head)
  learnt = Gather(lines, input_ids)  logits = Add(guessed, learnt)
}}"""

TOKENIZER = byte_level()
_KNOWN = TOKENIZER.get_vocab()
TOKENIZER.add_tokens([it for cue in LINES for it in (cue, *LINES[cue]) if it not in _KNOWN])
END = TOKENIZER.token_to_id("<|end|>")


def write_decoder(folder: Path, template: str | None = TAGGED + "{{ cue }}") -> Path:
    """As Optimum lays it out. A request's chat_template_kwargs can give the template a cue."""
    size = TOKENIZER.get_vocab_size() + 7  # Models pad their vocabularies
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.3, (WIDTH, WIDTH)) for name in ("wq", "wk", "wv")}
    weights["table"] = random.normal(0, 1, (size, WIDTH))
    weights["head"] = random.normal(0, 0.4, (WIDTH, size))
    lines = weights["lines"] = np.zeros((size, size))
    for cue, line in LINES.items():
        tokens = [*map(TOKENIZER.token_to_id, [cue, *line]), END]
        lines[:, tokens] -= 10  # Nothing else leads into a line
        for before, after in itertools.pairwise(tokens):
            lines[before, after] = 60
    model = onnx.parser.parse_model(_GRAPH.replace("SIZE", str(size)))
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype("f"), name))
    config = {"architectures": ["ToyForCausalLM"], "max_position_embeddings": LENGTH}
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"eos_token_id": [END]})
    onnx.save(model, folder / "model.onnx")
    return write_tokenizer(folder, TOKENIZER, eos_token="</s>", chat_template=template)


def greedy(folder: Path, prompt: list[int], count: int) -> tuple[list[int], list[np.ndarray]]:
    """ONNX Runtime's tokens, and the log-probabilities from which each was chosen."""
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    past = {port.name: np.zeros((1, 1, 0, WIDTH), "f") for port in session.get_inputs()[1:]}
    tokens, rows = [], []
    for _ in range(count):
        logits = session.run(["logits"], {"input_ids": np.array([prompt + tokens]), **past})[0][
            0, -1
        ]
        rows.append(logits - np.logaddexp.reduce(logits))
        tokens.append(int(logits.argmax()))
    return tokens, rows
