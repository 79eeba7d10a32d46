"""Run by torchrun for test_sharding.py: each rank measures, and writes what it found."""

import json
import os
import sys
from pathlib import Path

import torch
from torch import distributed, nn

from examples.drafter import score
from examples.drafter.train import target_text, train
from harness import HarnessError, install_adapter
from tests.adapters.zoo import adapt, base, chain, distance, run
from tests.evaluation.bench import evaluate

CONTEXT = {"base": {}, "config": {}, "runtime": {}, "sources": {}}
ROW = {"layer": "row"}
MODELS = {
    "llama": {"lora_bias": True, "modules_to_save": ["lm_head"]},
    "qwen": {},
    "gpt2": {"bias": "all"},
    "bert": {"task_type": "SEQ_CLS"},
}


def error_of(work):
    try:
        work()
    except HarnessError as error:
        return str(error)
    return None


def whole_model(name, folder):
    adapt(base(name), folder, target_modules="all-linear", **MODELS[name])
    alone = install_adapter(one := base(name), folder)
    shared = install_adapter(two := base(name), folder, shard="auto")
    held, whole = (
        sum(m.get_submodule(layer).weight.untyped_storage().nbytes() for layer in shared.layers)
        for m in (two, one)
    )
    return {
        "distance": distance(run(two), run(one)),
        "to_base": distance(run(two), run(base(name))),
        "share": held / whole,
        "layout": shared.details["layout"],
        "base": [alone.base_weights, shared.base_weights],
        "identities": [i.identities({"all": []}, **CONTEXT)["all"] for i in (alone, shared)],
    }


def row_layer(folder):
    torch.manual_seed(0)
    model, x = chain(layer=nn.Linear(256, 64)), torch.randn(100, 256).bfloat16()
    exact = adapt(model, folder, target_modules=["layer"]).double()(x.double())
    uneven = error_of(lambda: install_adapter(chain(layer=nn.Linear(3, 4)), folder, shard=ROW))
    installed = install_adapter(model, folder, shard=ROW)
    found = {
        "rounded_right": float((model(x) == exact.bfloat16()).double().mean()),
        "factors": [
            list(installed.layers["layer"].a.shape),
            list(installed.layers["layer"].b.shape),
        ],
        "uneven": uneven,
    }
    if distributed.get_rank() == 1:
        installed.layers["layer"].a.data.add_(1)
    return found | {"changed": error_of(lambda: installed.identities({"all": []}, **CONTEXT))}


def drafter(folder):
    train(folder, steps=3)
    two, installed = score.install(folder)
    install_adapter(one := score.make_base(), folder)
    text = target_text(4, seed=0)
    return {
        "distance": distance(two(text)[0], one(text)[0]),
        "grouped": list(installed.layers["blocks.0.out_grouped"].a.shape),
        "column": list(installed.layers["blocks.0.up"].b.shape),
    }


def other_adapters(folder):
    adapt(base("llama"), folder, lora_alpha=8 + distributed.get_rank())
    return error_of(lambda: install_adapter(base("llama"), folder, shard="auto"))


def main(out, *command):
    torch.set_num_threads(1)
    rank = os.environ["RANK"]
    # The command joins torchrun's own group, as it would alone; the rest meets in a file.
    evaluate(*command)
    distributed.init_process_group("gloo", f"file://{out}/meeting", rank=int(rank), world_size=2)
    folder = Path(out) / rank
    found = {name: whole_model(name, folder / name) for name in MODELS}
    found |= {f.__name__: f(folder / f.__name__) for f in (row_layer, drafter, other_adapters)}
    (folder / "found.json").write_text(json.dumps(found))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
