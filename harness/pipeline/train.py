"""Train the LoRA adapter and its heads."""

from attrs import frozen

from harness.config import Kernels, Runtime, Train
from harness.data.batches import encode_rows
from harness.data.examples import class_names, majority_labels, read_examples
from harness.data.tokens import load_tokenizer
from harness.identity.adapter import digest_adapter
from harness.kernels.binding import bind_kernels, model_backends
from harness.kernels.clearance import require_gated, require_gated_launches
from harness.models.determinism import set_determinism
from harness.models.loading import base_identity, load_base
from harness.receipts.recording import Run, stage
from harness.training.loop import train_lora, write_steps
from harness.training.lora import add_lora, save_adapter


@frozen
class Config:
    runtime: Runtime
    kernels: Kernels
    train: Train

    @property
    def backends(self) -> dict[str, str]:
        return model_backends(self.kernels.use, self.runtime.device, self.train.precision)


def require_gates(run: Run[Config]) -> None:
    set_determinism(run.config.runtime, run.config.train.seed)
    require_gated(run.upstream, run.runtime(), run.config.backends, run.config.train.precision)


def main() -> None:
    with stage(Config, accept=require_gates) as run:
        device, train = run.config.runtime.device, run.config.train
        base, tokenizer = run.input("artifacts/build"), run.input("artifacts/data/tokenizer.json")
        examples = read_examples(run.input("artifacts/data/train.jsonl"))
        classes = class_names(examples)
        model = add_lora(
            load_base(base, device, train.precision),
            {head: len(names) for head, names in classes.items()},
            rank=train.rank,
            alpha=train.alpha,
            dropout=train.dropout,
        )
        rows = encode_rows(examples, load_tokenizer(tokenizer), classes)
        with bind_kernels(run.config.backends, device) as usage:
            steps = train_lora(model, rows, train)
        usage.require_ran(backward=True)
        require_gated_launches(run.upstream, usage.launches)

        adapter, identity = run.output("artifacts/train/adapter"), base_identity(base, tokenizer)
        note = {"base": identity, "labels": classes, "majority": majority_labels(examples)}
        save_adapter(model, adapter, note)
        write_steps(run.output("artifacts/train/steps.csv"), steps)
        run.report(
            adapter=digest_adapter(adapter),
            base=identity,
            backends=usage.summary(),
            launch_configs=usage.launches.sorted_configs(),
            steps=len(steps),
            final_loss=round(steps[-1].loss, 6),
            chain=steps[-1].link,
        )
