"""Small tokenizers of each family, and chat templates in the styles that models have."""

import json
from pathlib import Path

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

CORPUS = (Path(__file__).parents[3] / "models/sentences.txt").read_text().splitlines()
SPECIAL = ["<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>", "<|end|>", "[CALLS]"]

TAGGED = """\
{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}
{% for message in messages %}
{{ '<|' + message.role + '|>' + message.content }}
{%- for call in message.tool_calls or [] %}
{% if not loop.first %}{{ '\\n' }}{% endif %}
<call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</call>
{%- endfor %}
<|end|>
{% endfor %}
{% if add_generation_prompt %}<|assistant|>{% endif %}"""


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def byte_level() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_tokens(["<call>", "</call>", "<b>"])
    return tokenizer


def sentence_piece() -> Tokenizer:
    """It puts a space before a text, falls back on bytes, and strips what follows <|end|>."""
    pieces = ["<unk>", *SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyz<>|/", "▁t", "he", "▁the"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(
        [AddedToken(it, rstrip=it == "<|end|>", normalized=False) for it in ["<unk>", *SPECIAL]]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return tokenizer


def unigram() -> Tokenizer:
    """Its special tokens are also the likeliest of its ordinary pieces."""
    pieces = [(it, 0.0) for it in ["<unk>", *SPECIAL]] + [(it, -5.0) for it in "abs</>"]
    tokenizer = Tokenizer(models.Unigram(pieces, 0))
    tokenizer.add_special_tokens(["<unk>", *SPECIAL])
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 2)])
    return tokenizer


def word_piece() -> Tokenizer:
    letters = "abcdefghijklmnopqrstuvwxyz"
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters, *(f"##{it}" for it in letters), *"[]."]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(pieces[:4])
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def write_tokenizer(folder: Path, tokenizer: Tokenizer, **config: object) -> Path:
    """With an empty ONNX file, if the folder has none."""
    write_json(folder / "tokenizer_config.json", config)
    tokenizer.save(str(folder / "tokenizer.json"))
    if not any(folder.rglob("*.onnx")):
        (folder / "model.onnx").touch()
    return folder
