"""The page in an export's folder that says how to run it."""

import json
import shlex

from harness.export.config import Export
from harness.export.source import Source

_TITLE = (
    "# An export from harness\n\n`harness audit` on this folder, in its project, shows its score.\n"
)
_SERVE = """
Serve it from this folder, and then run `harness check-server URL` in the project.

```sh
{command}
```
"""
_CLASSIFY = """
It classifies a text. Run these lines in this folder.

```python
import json
from pathlib import Path

{imports}import torch
import transformers

TEXT = 'Your text'
note = json.loads(Path("export.json").read_bytes())
tokenizer = transformers.AutoTokenizer.from_pretrained(".")
{load}
suffix = tokenizer.encode(note["suffix"], add_special_tokens=False)
tokens = tokenizer.encode(TEXT, truncation=True, max_length=note["max_tokens"] - len(suffix))
with torch.no_grad():
    logits = model(input_ids=torch.tensor([tokens + suffix])).logits
answer = note["labels"][logits.argmax()]
```
"""
_LOAD_MERGED = 'model = transformers.AutoModelForSequenceClassification.from_pretrained(".")'
_LOAD_PEFT = """\
BASE = {base!a}
config = transformers.AutoConfig.from_pretrained(BASE{revision})
for part in (config, config.get_text_config()):
    part.update(note["config"])
base = transformers.AutoModelForSequenceClassification.from_pretrained(
    BASE, config=config, dtype=torch.bfloat16{revision}
)
model = peft.PeftModel.from_pretrained(base, ".")"""
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_GGUF = {
    "gguf": "llama-server --jinja --model model.gguf",
    "gguf-lora": "llama-server --jinja --model base.gguf --lora adapter.gguf",
}


def make_readme(source: Source, settings: Export) -> str:
    config, is_peft = source.adapter.config, settings.format == "peft"
    base, revision = config.get("base_model_name_or_path") or "path/to/the/base", config["revision"]
    if source.labels:
        load = _LOAD_PEFT.format(base=base, revision=f", revision={revision!a}" if revision else "")
        imports = "import peft\n" * is_peft
        return _TITLE + _CLASSIFY.format(imports=imports, load=load if is_peft else _LOAD_MERGED)
    mode = source.adapter.note.thinking if "enable_thinking" in (source.template or "") else None
    mode = None if mode == "mixed" else mode
    words = ["vllm", "serve", ".", "--served-model-name", "merged"]
    if is_peft:
        rank = next((size for size in _VLLM_RANKS if size >= config["r"]), config["r"])
        words = ["vllm", "serve", base, *["--revision", revision] * bool(revision)]
        words += ["--tokenizer", ".", "--generation-config", ".", "--dtype", "bfloat16"]
        words += ["--enable-lora", "--max-lora-rank", str(rank), "--lora-modules", "adapter=."]
    if settings.is_gguf:
        words = [*_GGUF[settings.format].split(), *(["--reasoning", mode] if mode else [])]
    elif mode:
        words += ["--default-chat-template-kwargs", json.dumps({"enable_thinking": mode == "on"})]
    return _TITLE + _SERVE.format(command=shlex.join(words))
