"""The README of an adapter's folder: the lines that load it with transformers and PEFT alone."""

from collections.abc import Mapping
from typing import Any

from harness.data.formats import FIXED_DATE, Format, GenerateFormat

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
_CLASSIFIES = """\
It classifies a text with the linear heads in `heads.safetensors`. **PEFT does not load that file.**
`AutoModelForSequenceClassification` would put a random head in their place, and predict noise."""
_CHATS = "It answers a chat, in the template that is saved here with its tokenizer."
_COMPLETES = "It completes plain text. It was trained with no chat template, so apply none."
_SOME_THINK = " Some of its answers in training began with a thought: see `enable_thinking` below."
_LOAD = """\
import peft
{more_imports}import torch
import transformers

tokenizer = transformers.AutoTokenizer.from_pretrained(ADAPTER)
model = transformers.{auto_class}.from_pretrained(BASE, dtype=torch.bfloat16{revision})
peft.PeftModel.from_pretrained({adapted}, ADAPTER)  # it adapts the model in place
"""
_CLASSIFY_IMPORTS = "import json\nfrom pathlib import Path\n\n"
_CLASSIFY = """\
note = json.loads(Path(ADAPTER, "harness.json").read_bytes())
heads = safetensors.torch.load_file(Path(ADAPTER, "heads.safetensors"))

suffix = tokenizer.encode(note["format"]["suffix"], add_special_tokens=False)
room = note["format"]["max_tokens"] - len(suffix)
tokens = tokenizer.encode(TEXT, truncation=True, max_length=room) + suffix
with torch.no_grad():
    last = model.base_model(torch.tensor([tokens])).last_hidden_state[0, -1].float()
answer = {
    head: classes[(heads[f"heads.{head}.weight"] @ last + heads[f"heads.{head}.bias"]).argmax()]
    for head, classes in note["labels"].items()
}
"""
_CHAT_PROMPT = """\
prompt = tokenizer.apply_chat_template(
    [{{"role": "user", "content": TEXT}}],
    add_generation_prompt=True,
    enable_thinking={thinking},{date}
    return_tensors="pt",
)["input_ids"]
"""
_WITH_FIXED_DATE = f"""
    # The template prints today's date, which in training was always this one.
    chat_template={FIXED_DATE!a} + tokenizer.chat_template,"""
_PLAIN_PROMPT = 'prompt = tokenizer.encode(TEXT, return_tensors="pt")\n'
_GENERATE = """
{prompt}greedy = {{"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 256}}
written = model.generate(prompt, eos_token_id={stops}, **greedy)[0, prompt.shape[1] :]
answer = tokenizer.decode(written, skip_special_tokens=True).strip()
"""


def make_readme(
    form: Format, note: Mapping[str, Any], hub: Mapping[str, str], head_prefix: str
) -> str:
    """`head_prefix` is where a model with a head keeps its backbone. A name is only ever quoted."""
    root, revision = note.get("root", ""), hub.get("revision")
    is_wrapped = root.endswith("language_model.")
    lines = _LOAD.format(
        more_imports="" if isinstance(form, GenerateFormat) else "import safetensors.torch\n",
        auto_class="AutoModelForImageTextToText" if is_wrapped else "AutoModelForCausalLM",
        revision=f", revision={revision!a}" if revision else "",
        adapted="model" if root.startswith(head_prefix) else "model.base_model",
    )
    if isinstance(form, GenerateFormat):
        thinking = note.get("thinking")
        summary = _CHATS + _SOME_THINK * (thinking == "mixed") if form.chat_template else _COMPLETES
        lines += _generate(form, thinking == "on")
    else:
        summary, lines = _CLASSIFIES, _CLASSIFY_IMPORTS + lines + _CLASSIFY
    base = hub.get("base_model_name_or_path") or "path/to/the/base"
    return _PAGE.format(summary=summary, base=base, lines=lines)


def _generate(form: GenerateFormat, thinking: bool) -> str:
    prompt = _PLAIN_PROMPT
    if form.chat_template:
        date = _WITH_FIXED_DATE * ("strftime_now" in form.chat_template)
        prompt = _CHAT_PROMPT.format(thinking=thinking, date=date)
    return _GENERATE.format(prompt=prompt, stops=sorted(form.stop_tokens()))
