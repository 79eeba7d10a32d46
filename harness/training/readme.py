"""The README of an adapter's folder: the lines that load it with transformers and PEFT alone."""

from collections.abc import Mapping

from harness.tasks.interface import ReadmeParts

_PAGE = """\
# A LoRA adapter, trained with harness

{summary}

Set these three. `harness.json` has the digests of the base, and the format of the rows.

```python
BASE = {base!a}
ADAPTER = 'path/to/this/folder'
TEXT = 'Your text'
```

These lines load it and run it. Its tensors are named for the class below, and with another class
PEFT may find none of them.

```python
{lines}```
"""
_LOAD = """\
{imports}
tokenizer = transformers.AutoTokenizer.from_pretrained(ADAPTER)
model = transformers.{auto_class}.from_pretrained(BASE, dtype=torch.bfloat16{revision})
peft.PeftModel.from_pretrained({adapted}, ADAPTER)  # it adapts the model in place
"""


def make_readme(parts: ReadmeParts, root: str, hub: Mapping[str, str], head_prefix: str) -> str:
    """`head_prefix` is where a model with a head keeps its backbone. A name is only ever quoted."""
    revision, is_wrapped = hub.get("revision"), root.endswith("language_model.")
    lines = _LOAD.format(
        imports=parts.imports,
        auto_class="AutoModelForImageTextToText" if is_wrapped else "AutoModelForCausalLM",
        revision=f", revision={revision!a}" if revision else "",
        adapted="model" if root.startswith(head_prefix) else "model.base_model",
    )
    base = hub.get("base_model_name_or_path") or "path/to/the/base"
    return _PAGE.format(summary=parts.summary, base=base, lines=lines + parts.lines)
