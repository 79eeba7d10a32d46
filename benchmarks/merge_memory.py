"""The memory that writing a merged export takes, against the size of one shard."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import peft
import psutil
import torch
import transformers
from tokenizers import Tokenizer, models

from harness.adapters.folder import read_adapter
from harness.config import Model
from harness.export.merged import write_merged
from harness.export.source import Source
from harness.tasks.generate import GenerateFormat

_SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 16}


def build(folder: Path) -> None:
    config = transformers.LlamaConfig(**_SIZES, num_attention_heads=16, vocab_size=8)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "base", max_shard_size="420MB")
    words = Tokenizer(models.WordLevel({"<end>": 0}, "<end>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(folder / "base")
    lora = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(str(folder / "adapter"))


def measure(folder: Path) -> None:
    base = folder / "base"
    form = GenerateFormat(transformers.AutoTokenizer.from_pretrained(base), 8, None)
    source = Source(base, Model(base=str(base)), read_adapter(folder / "adapter"), form, base)
    layers, before = len(source.deltas), psutil.Process().memory_info().rss
    (folder / "merged").mkdir()
    write_merged(source, folder / "merged", {})
    rise = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    shards = [path.stat().st_size for path in base.glob("*.safetensors")]
    print(f"{layers} adapted layers, {len(shards)} shards, {sum(shards) >> 20} MiB in all")
    print(f"memory rose by {rise >> 20} MiB: {rise / max(shards):.2f} of the largest shard")


def main() -> None:
    if sys.argv[1:]:
        {"build": build, "measure": measure}[sys.argv[1]](Path(sys.argv[2]))
        return
    with tempfile.TemporaryDirectory() as folder:
        for step in ("build", "measure"):  # apart, as a process has only one peak
            subprocess.run([sys.executable, "-m", __spec__.name, step, folder], check=True)


if __name__ == "__main__":
    main()
