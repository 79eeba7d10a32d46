"""Train a small adapter in this process, and save it as the train stage does."""

import torch
from attrs import evolve

from harness.data.tokens import identify_tokenizer
from harness.identity.base import identify_base
from harness.models.families import family_of
from harness.models.loading import load_base
from harness.tasks import TASKS
from harness.tasks.classify import ClassifyFormat
from harness.training.config import Train
from harness.training.loop import train_lora
from harness.training.lora import add_lora, save_adapter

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
    task = TASKS["classify" if isinstance(form, ClassifyFormat) else "generate"]
    tokenizer, loaded = tokenizer or base, load_base(base, head=task.uses_output_layer)
    stored = identify_base(base) | {"tokenizer": identify_tokenizer(tokenizer)}
    note = evolve(form.make_note(examples), base=stored | loaded.identify(), root=loaded.root)
    rows, loaded = form.encode(examples, note).rows, loaded.place("cpu", "fp32")
    torch.manual_seed(0)
    model = add_lora(loaded, task.make_head(loaded.model, note), rank=8, alpha=16)
    if steps:
        settings = Train(steps=steps, batch=len(rows), micro_batch=len(rows), lr=0.01)
        with family_of(base).bind(family_of(base).backends("torch", "cpu", "fp32"), "cpu"):
            train_lora(model, rows, settings)
    save_adapter(model, folder, note, hub, (form, tokenizer))
