"""Folders of small encoders with random weights, whose tokens attend to one another."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from tests.apps.text.vocabularies import word_piece, write_json, write_tokenizer

WIDTH = 8
LENGTH = 100

_INPUTS = "int64[b,n] input_ids, int64[b,n] attention_mask, int64[b,n] token_type_ids"
_LAYER = """
  zero = Constant <value = int64[1] {0}> ()  one = Constant <value = int64[1] {1}> ()
  words = Gather(table, input_ids)  kinds = Gather(types, token_type_ids)  x = Add(words, kinds)
  keys = Transpose <perm = [0, 2, 1]> (x)  scores = MatMul(x, keys)
  seen = Cast <to = 9> (attention_mask)  mask = Unsqueeze(seen, one)
  lowest = Constant <value = float {-1e30}> ()  masked = Where(mask, scores, lowest)
  weights = Softmax(masked)  mixed = MatMul(weights, x)  states = Add(x, mixed)"""
_HEAD = "first = Gather <axis = 1> (states, origin)  {} = MatMul(first, head)"


def _write_encoder(path: Path, outputs: str, head: str = "", columns: int = 1) -> None:
    header = '<ir_version: 10, opset_import: ["" : 21]> encoder'
    text = f"{header} ({_INPUTS}) => ({outputs}) <int64 origin = {{0}}> {{ {_LAYER} {head} }}"
    model = onnx.parser.parse_model(text)
    random = np.random.default_rng(0)
    for name, shape in {
        "table": (64, WIDTH),
        "types": (2, WIDTH),
        "head": (WIDTH, columns),
    }.items():
        values = random.normal(0, 0.4, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)


def write_embedder(
    folder: Path,
    pooling: dict[str, object] | None = None,
    modules: tuple[str, ...] = ("Transformer", "Pooling", "Normalize"),
    *,
    pools_itself: bool = False,
) -> Path:
    """As Sentence Transformers lays it out."""
    outputs = f"float[b,n,{WIDTH}] states" + ", float[b,3] sentence_embedding" * pools_itself
    head = _HEAD.format("sentence_embedding") * pools_itself
    _write_encoder(folder / "onnx/model.onnx", outputs, head, 3)
    write_json(folder / "config.json", {"max_position_embeddings": 512})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": LENGTH})
    write_json(folder / "1_Pooling/config.json", pooling or {"pooling_mode_mean_tokens": True})
    listed = [
        {"path": f"{index}_{it}", "type": f"sentence_transformers.models.{it}"}
        for index, it in enumerate(modules)
    ]
    write_json(folder / "modules.json", listed)
    tokenizer = word_piece()
    tokenizer.enable_truncation(4)  # As many are saved
    tokenizer.enable_padding(length=4)
    return write_tokenizer(folder, tokenizer, model_max_length=10**30)


def write_reranker(folder: Path, labels: int = 1) -> Path:
    _write_encoder(
        folder / "model.onnx", f"float[b,{labels}] logits", _HEAD.format("logits"), labels
    )
    write_json(folder / "config.json", {"architectures": ["ToyForSequenceClassification"]})
    return write_tokenizer(folder, word_piece(), model_max_length=LENGTH)
