"""An adapter with random factors on a small checkpoint, and the logits that it gives natively."""

import random

import torch
from attrs import evolve

from harness.adapters.folder import read_adapter
from harness.config import Model
from harness.data.tokens import load_tokenizer
from harness.export import exporting
from harness.export.config import Export
from harness.export.folder import move_into_place
from harness.export.source import Source
from harness.identity.base import identify_base
from harness.models.families import family_of
from harness.models.loading import load_base
from harness.tasks import TASKS
from harness.tasks.classify import ClassifyFormat, LabelledText
from harness.tasks.generate import Exchange, GenerateFormat
from harness.training.lora import add_lora, save_adapter, trainable
from tests.models.checkpoints import TEMPLATE

ROW = random.Random(0).choices(range(3, 259), k=24)


def adapt(base, *, heads=(), template=TEMPLATE, std=0.05, **options):
    """Gives the source, and its last logits after ROW in FP32. With `heads` it classifies."""
    tokenizer, task = load_tokenizer(base), TASKS["classify" if heads else "generate"]
    if heads:
        form = ClassifyFormat(tokenizer, 16, " is")
        examples = [LabelledText(x, x, dict.fromkeys(heads, x)) for x in ("no", "yes", "=1+1")]
    else:
        form, examples = GenerateFormat(tokenizer, 64, template), [Exchange("1", "1", "2")]
    loaded = load_base(base, head=task.uses_output_layer)
    identity = identify_base(base) | loaded.identify()
    note = evolve(form.make_note(examples), base=identity, root=loaded.root)
    loaded = loaded.place("cpu", "fp32")
    torch.manual_seed(0)
    model = add_lora(loaded, task.make_head(loaded.model, note), rank=4, alpha=8, **options)
    for name, tensor in trainable(model).items():
        if "lora_A" not in name:
            tensor.data.normal_(std=std if "lora_B" in name else 0.3 * (tensor.ndim > 1))
    save_adapter(model, base.with_name("adapter"), note, None, (form, base))
    family = family_of(base)
    with torch.no_grad(), family.bind(family.backends("torch", "cpu", "fp32"), "cpu"):
        logits, *_ = model(torch.tensor([ROW]), torch.tensor([len(ROW) - 1])).values()
    adapter = read_adapter(base.with_name("adapter"))
    return Source(base, Model(base=str(base)), adapter, form, base), logits[0].log_softmax(0)


def write(source, folder, form, quantize=None):
    settings = Export(form, quantize)
    with exporting.written(source, settings, folder) as draft:
        move_into_place(draft, folder)
    return folder


def distance(listed, logprobs):
    """The root mean square over a consumer's likeliest tokens."""
    return float((logprobs[list(listed)] - torch.tensor([*listed.values()])).square().mean().sqrt())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
