"""Train a small adapter in this process, and save it as the train stage does."""

import torch

from harness.data.examples import class_names
from harness.data.formats import ClassifyFormat
from harness.data.tokens import identify_tokenizer
from harness.identity.base import identify_base
from harness.models.families import family_of
from harness.models.loading import load_base
from harness.training.config import Train
from harness.training.loop import train_lora
from harness.training.lora import TrainedOn, add_lora, save_adapter

# As the larger Qwen3.5 models' template does, it opens a thought unless it is told not to.
THINKS = (
    "{% for m in messages %}<turn>{{ m.role[0] }}:"
    "{% if m.role == 'assistant' %}{{ '+' if '</think>' in m.content else '-' }}{% endif %}"
    "{{ m.content }}</turn>{% endfor %}{% if add_generation_prompt %}<turn>a:"
    "{{ '+' if enable_thinking | default(true) else '-' }}{% endif %}"
)
DATED = "{{ strftime_now('%y') }}"
ANSWERS = {"1": "no", "22222": "surely"}
THOUGHTS = {"1": "</think>x", "22222": "</think>yz"}


def train(base, folder, form, examples, *, steps, tokenizer=None, hub=None):
    tokenizer, note = tokenizer or base, {"format": form.describe()}
    if isinstance(form, ClassifyFormat):
        note["labels"] = class_names(examples)
        rows = form.encode(examples, note["labels"]).rows
        classes = {head: len(names) for head, names in note["labels"].items()}
    else:
        rows, classes = form.encode(examples).rows, None
    loaded = load_base(base, head=classes is None)
    stored = identify_base(base) | {"tokenizer": identify_tokenizer(tokenizer)}
    note |= {"base": stored | loaded.identify(), "root": loaded.root}
    torch.manual_seed(0)
    model = add_lora(loaded.place("cpu", "fp32"), classes, rank=8, alpha=16)
    if steps:
        settings = Train(steps=steps, batch=len(rows), micro_batch=len(rows), lr=0.01)
        with family_of(base).bind(family_of(base).backends("torch", "cpu", "fp32"), "cpu"):
            train_lora(model, rows, settings)
    save_adapter(model, folder, note, hub, TrainedOn(form, tokenizer, examples))
