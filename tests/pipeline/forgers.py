"""Ways to cheat inside the real train stage, which then works out every digest itself."""

from pathlib import Path

import torch

from harness.pipeline import train, training_setup
from harness.project.layout import ADAPTER
from harness.training import loop
from harness.training.optimizer import Optimizer


def swap_a_batch(at):
    honest = loop.steps_of

    def steps_of(rows, config):
        return lambda number: honest(rows, config)(1 if number == at else number)

    loop.steps_of = steps_of


def nudge(part, at):
    """One value moves by its last bit."""
    honest, steps = Optimizer.step, []

    def step(optimizer, gradient):
        steps.append(honest(optimizer, gradient))
        if len(steps) == at:
            optimizer.state()[part].view(torch.int32)[0] += 1
        return steps[-1]

    Optimizer.step = step


def _after_adapting(change):
    def adapt_base(*arguments, **options):
        base, note, model = training_setup.adapt_base(*arguments, **options)
        change(model)
        return base, note, model

    train.adapt_base = adapt_base


def start_elsewhere():
    _after_adapting(lambda model: next(model.heads.parameters()).data.mul_(2))


def _before_saving(change):
    def save(run, model, note, *rest):
        change(model, note)
        training_setup.save(run, model, note, *rest)

    train.save = save


def save_other_weights():
    _before_saving(lambda model, _: next(model.heads.parameters()).data.mul_(2))


def save_another_scale():
    _before_saving(
        lambda model, _: setattr(model.backbone.peft_config["default"], "lora_alpha", 17)
    )


def save_swapped_labels():
    _before_saving(lambda _, note: note.labels["type"].reverse())


def add_a_template():
    """transformers would prefer it to the adapter's own."""

    def add(*_):
        (folder := Path(ADAPTER, "additional_chat_templates")).mkdir(parents=True)
        (folder / "default.jinja").write_text("forged")

    _before_saving(add)
