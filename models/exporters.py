"""Decoders as onnxruntime-genai and Optimum export them, made once and then kept in the cache.

Each exporter needs other versions of some packages than requirements-export.txt has. Those go in
a folder of its own, which only the process that runs the exporter has on its path.
"""

import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from models import catalog, zoo

EXPORTS = catalog.CACHE / "exports"
PACKAGES = {
    "genai": "onnxruntime-genai==0.18.0 onnxruntime==1.32.0",
    "optimum": "optimum-onnx==0.1.0 optimum==2.3.1 transformers==4.57.6 huggingface_hub==0.36.2 "
    "tokenizers==0.22.2 requests==2.34.2 urllib3==2.8.1 charset_normalizer==3.5.3",
}
TRAINED = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}

VOCABULARY, POSITIONS = 320, 128
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": POSITIONS,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,  # With random weights, a tied head repeats its input
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOWED = {"head_dim": 16, "sliding_window": 8}
ALTERNATING = WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}
# By transformers' name for the architecture: how it differs from SMALL.
RANDOM: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen3": {"head_dim": 32},
    "gemma2": WINDOWED,
    "gemma3_text": ALTERNATING,
    "phi": {"hidden_size": 128, "num_key_value_heads": 4, "initializer_range": 0.4},
    "phi3": {"original_max_position_embeddings": POSITIONS},
    "gpt_oss": ALTERNATING | {"num_local_experts": 8, "num_experts_per_tok": 2},
}


def fetch(
    exporter: str, name: str, precision: str = "fp32", provider: str = "cpu", *options: str
) -> Path:
    """The folder of an export. Only onnxruntime-genai takes the arguments after the name."""
    folder = EXPORTS / "-".join([exporter, name, precision, provider, *options])
    if folder.exists():
        return folder
    source = zoo.download_checkpoint(TRAINED[name]) if name in TRAINED else name
    environment = os.environ | {"PYTHONPATH": str(_install(exporter)), "ORT_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory(dir=EXPORTS, prefix=".") as staging:
        command = [sys.executable, "-m", __name__, exporter, source, staging, precision, provider]
        command += options
        subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], check=True)
        shutil.move(Path(staging) / "export", folder)
    return folder


def _install(exporter: str) -> Path:
    requirements = PACKAGES[exporter].split()
    folder = EXPORTS / "packages" / requirements[0]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as staging:
            zoo.run_pip("install", f"--target={staging}/packages", *requirements)
            shutil.move(f"{staging}/packages", folder)
    return folder


def _save_random(architecture: str, folder: Path) -> None:
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **SMALL | RANDOM[architecture])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weights in model.named_parameters():
        if weights.ndim == 1 or name.endswith("bias"):  # Ones and zeros would hide mistakes
            weights.data += 0.1 * torch.randn_like(weights)
    tensors = model.state_dict()
    for name, weights in model.named_parameters():
        if weights.ndim == 3:  # onnxruntime-genai quantises experts from MXFP4 blocks of 32
            blocks = (len(weights), weights.shape[2], weights.shape[1] // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(122, 125, blocks, dtype=torch.uint8)
    model.save_pretrained(folder, state_dict=tensors)
    words = tokenizers.models.WordLevel({str(it): it for it in range(VOCABULARY)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)


def _export(
    exporter: str, source: str, staging: str, precision: str, provider: str, *options: str
) -> None:
    # Optimum imports these if it can, and they need a later transformers than it does.
    sys.modules.update(dict.fromkeys(["diffusers", "timm"]))  # type: ignore[arg-type]
    if source in RANDOM:
        _save_random(source, Path(staging, "checkpoint"))
        source = f"{staging}/checkpoint"
    if exporter == "optimum":
        from optimum.exporters.onnx import main_export

        task = "text-generation-with-past"
        main_export(source, f"{staging}/export", task=task, do_validation=False)
        return
    sys.argv[1:] = ["-i", source, "-o", f"{staging}/export", "-c", f"{staging}/cache"]
    sys.argv += ["-p", precision, "-e", provider]
    # At its default level, 4-bit matmuls round their activations to bytes.
    sys.argv += ["--extra_options", "hf_token=false", "windowed_kv_cache=false", "accuracy_level=1"]
    sys.argv += options
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")


if __name__ == "__main__":
    _export(*sys.argv[1:])
