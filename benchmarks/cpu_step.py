"""Training on a CPU against a plain PEFT loop, on the same batches of CLINC150.

Usage: python -m benchmarks.cpu_step TRAIN.csv, with the file that examples/clinc150 writes.
"""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

import peft
import torch
from transformers import AutoModel

from harness.config.structuring import structure
from harness.data.batches import shuffled_steps
from harness.data.rows import Row
from harness.data.tokens import load_tokenizer
from harness.gates.engine.workers import fresh_processes
from harness.identity.adapter import Note
from harness.models.determinism import set_determinism
from harness.models.families.decoder import Decoder
from harness.models.heads import Heads
from harness.models.loading import load_base
from harness.probe.params import Params
from harness.project.params import read_mapping
from harness.receipts.external_inputs import BASE, base_folder
from harness.recording.tuning import SPIN_COUNT, keep_freed_memory
from harness.tasks.classify import ClassifyFormat, class_names, read_labelled
from harness.training.chain import Chain
from harness.training.lora import add_lora
from harness.training.optimizer import Optimizer
from harness.training.step import train_step

PARAMS = structure(
    read_mapping(Path(__file__).parents[1] / "examples/clinc150/params.yaml"), Params
)
TRAIN, THREADS, ROUNDS, STEPS_A_ROUND = PARAMS.train, 2, 5, 4

Step = Callable[[Sequence[Row]], None]


def plain_peft(folder: Path, classes: dict[str, int]) -> Step:
    """Right-padded with no mask, which is its fastest, and with nothing made deterministic."""
    config = peft.LoraConfig(r=TRAIN.rank, lora_alpha=TRAIN.alpha, target_modules="all-linear")
    model = peft.get_peft_model(AutoModel.from_pretrained(folder, dtype=torch.float32), config)
    width = model.config.hidden_size
    heads = torch.nn.ModuleDict({name: torch.nn.Linear(width, n) for name, n in classes.items()})
    trained = [x for x in (*model.parameters(), *heads.parameters()) if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=TRAIN.lr, weight_decay=0.0)

    def step(rows: Sequence[Row]) -> None:
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row.tokens) for row in rows], True)
        hidden = model(input_ids=tokens, use_cache=False).last_hidden_state
        pooled = hidden[range(len(rows)), [len(row.tokens) - 1 for row in rows]]
        labels = {name: torch.tensor([row.labels[name] for row in rows]) for name in heads}
        cross_entropy = torch.nn.functional.cross_entropy
        sum(cross_entropy(head(pooled), labels[name]) for name, head in heads.items()).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def ours(folder: Path, classes: dict[str, int]) -> Step:
    set_determinism(PARAMS.runtime, TRAIN.seed)
    keep_freed_memory()
    base = load_base(folder).place("cpu", "fp32")
    model = add_lora(base, Heads.on(base.model, classes), rank=TRAIN.rank, alpha=TRAIN.alpha)
    optimizer = Optimizer(model, TRAIN.lr)
    chain = Chain(optimizer.weights)

    def step(rows: Sequence[Row]) -> None:
        with Decoder().bind(Decoder().backends("torch", "cpu", "fp32"), "cpu"):
            chain.add(train_step(model, optimizer, [rows], packed=True), TRAIN.lr)
        chain.settle()

    return step


_steps: list[Step] = []


def prepare(contender: Callable[..., Step], folder: Path, classes: dict[str, int]) -> None:
    _steps.append(contender(folder, classes))
    torch.set_num_threads(THREADS)


def seconds(chosen: Sequence[Sequence[Row]]) -> float:
    start = time.perf_counter()
    for rows in chosen:
        _steps[0](rows)
    return time.perf_counter() - start


def main(file: Path) -> None:
    folder, data = base_folder(PARAMS.model)[BASE], PARAMS.data
    examples = read_labelled(file, data.text, data.labels)
    names = class_names(examples)
    form = ClassifyFormat(load_tokenizer(folder), data.max_tokens, data.suffix)
    rows_of = shuffled_steps(
        form.encode(examples, Note(labels=names)).rows, TRAIN.batch, TRAIN.seed
    )
    batches = [rows_of(1 + index) for index in range(ROUNDS * STEPS_A_ROUND)]
    classes = {head: len(own) for head, own in names.items()}
    # Each in a process of its own, for a stage also sets how memory is freed and threads wait.
    with (
        fresh_processes(1, "0") as theirs,
        fresh_processes(1, "0", {"GOMP_SPINCOUNT": str(SPIN_COUNT)}) as mine,
    ):
        for pool, contender in ((theirs, plain_peft), (mine, ours)):
            pool.submit(prepare, contender, folder, classes).result()
            pool.submit(seconds, batches[:2]).result()
        times = [
            [pool.submit(seconds, batches[turn::ROUNDS]).result() for pool in (theirs, mine)]
            for turn in range(ROUNDS)
        ]
    ratios = [peer / own for peer, own in times]
    lengths = [[len(row.tokens) for row in rows] for rows in batches]
    padded = sum(max(each) * len(each) for each in lengths) / sum(map(sum, lengths))
    peer, own = (sum(column) / len(batches) for column in zip(*times, strict=True))
    print(f"seconds a step: plain PEFT {peer:.2f}, harness {own:.2f}; padding makes {padded:.2f}×")
    print(f"{statistics.median(ratios):.2f}× as fast ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    # By its real name, so that the workers import it and keep its state between tasks.
    import_module("benchmarks.cpu_step").main(Path(sys.argv[1]))
