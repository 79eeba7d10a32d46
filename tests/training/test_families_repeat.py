"""Each family trains to the same bits in one process, and after a kill on two ranks."""

import multiprocessing
import os
import random
import signal

import pytest
import torch

from harness.config import Runtime
from harness.data.rows import Row
from harness.models.determinism import set_determinism
from harness.models.distributed import joined
from harness.models.heads import NextToken
from harness.models.loading import load_base
from harness.training.checkpoints import Checkpoint, Checkpoints
from harness.training.config import Train
from harness.training.loop import train_lora
from harness.training.lora import add_lora
from harness.training.recompute import recompute_layers
from tests.models.published import PUBLISHED, write_published
from tests.pipeline.forked import free_port

_draw = random.Random(0)
ROWS = [Row(_draw.choices(range(3, 260), k=_draw.randint(3, 20)), {}, 1) for _ in range(24)]
CONFIG = Train(steps=4, batch=6, micro_batch=2, dropout=0.1, checkpoint_every=2)


def _train(base, folder, variables, generic, targets, *, is_killed=False, recomputes=False):
    os.environ.update(variables)
    set_determinism(Runtime(threads=1), 0)
    loaded = load_base(base, head=True, generic=generic).place("cpu", "fp32")
    torch.manual_seed(0)
    head, family = NextToken.on(loaded.model), loaded.family
    model = add_lora(loaded, head, rank=2, alpha=4, dropout=CONFIG.dropout, targets=targets)
    if recomputes:
        recompute_layers(model)
    with joined("cpu") as team, family.bind(family.backends("torch", "cpu", "fp32"), "cpu"):
        checkpoints = Checkpoints(folder, {})
        found = team.from_leader(checkpoints.open)

        def save(state):
            if team.leads:
                checkpoints.save(Checkpoint(state, {}))
            if is_killed:
                os.kill(os.getpid(), signal.SIGKILL)

        steps = train_lora(model, ROWS, CONFIG, team=team, start=found and found.state, save=save)
    links = " ".join(step.link for step in steps)
    (folder / f"rank{variables.get('RANK', 0)}").write_text(f"{bool(found)} {links}")


def train(base, folder, *arguments, ranks=1, **options):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.pipeline.imports"])
    team = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    each = [team | {"RANK": str(rank), "TORCHELASTIC_RUN_ID": "test"} for rank in range(ranks)]
    processes = [
        context.Process(target=_train, args=(base, folder, own, *arguments), kwargs=options)
        for own in (each if ranks > 1 else [{}])
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(timeout=240)
    return [process.exitcode for process in processes]


@pytest.mark.parametrize(
    ("preset", "generic", "targets"),
    [
        *((preset, False, None) for preset in PUBLISHED),
        ("qwen3-30b-a3b", False, ["all-linear", "experts"]),
        ("granite-4.0-h-tiny", True, None),
    ],
)
def test_a_killed_run_goes_on_with_two_ranks_and_recomputing_to_the_same_bits(
    tmp_path, preset, generic, targets
):
    base, whole, broken = (tmp_path / name for name in ("base", "whole", "broken"))
    write_published(base, preset)
    assert train(base, whole, generic, targets) == [0]
    assert train(base, broken, generic, targets, is_killed=True) == [-signal.SIGKILL]
    assert train(base, broken, generic, targets, ranks=2, recomputes=True) == [0, 0]

    resumed, *links = (whole / "rank0").read_text().split()
    assert (resumed, len(set(links))) == ("False", 4)
    for rank in ("rank0", "rank1"):
        assert (broken / rank).read_text().split() == ["True", *links]
