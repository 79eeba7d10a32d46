"""Portable pipelines on a GPU, each replayed on that machine's CPU."""

import json

import pytest
import torch

from tests.models.checkpoints import write_checkpoint
from tests.pipeline.driving import run, set_params
from tests.pipeline.test_spot_checks import commit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GRAPHS = {"graphs": True, "packing": False}
CLASSIFY = {"task": "classify", "text": "prompt", "labels": ["completion"]}


@pytest.mark.parametrize(
    ("base", "data", "train"),
    [
        ("llama", {}, GRAPHS | {"precision": "bf16"}),
        ("gpt2", {}, {"precision": "bf16", "dropout": 0.1, "gradient_checkpointing": True}),
        ("gpt2", CLASSIFY, GRAPHS),
        ("qwen", CLASSIFY, {"precision": "bf16", "memory_gib": 4, "targets": ["q_proj", "v_proj"]}),
    ],
)
def test_the_cpu_replays_it(tmp_path, base, data, train):
    write_checkpoint(tmp_path / "base", base)
    assert run(tmp_path, "harness", "init", "project").returncode == 0
    rows = ({"prompt": f"{'1' * (n % 7)}{n}%3=", "completion": str(n % 3)} for n in range(60))
    project = tmp_path / "project"
    (project / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    set_params(
        project,
        runtime={"device": "cuda", "portable": True},
        kernels={"check": []},
        model={"base": str(tmp_path / "base")},
        data={"task": "generate", "train": "rows.jsonl", "validation": 0.1, "test": 0.2} | data,
        train={"steps": 4, "batch": 6, "micro_batch": 3} | train,
        evaluate={} if data else {"max_new_tokens": 4},
    )
    done = run(project, "dvc", "repro")
    assert done.returncode == 0, done.stdout
    commit(project)

    done = run(project, "harness", "replay", CUDA_VISIBLE_DEVICES="")

    assert done.returncode == 0, done.stdout
    assert "build, train, evaluate: same bits on another machine" in done.stdout
