"""Score the drafter with its adapter installed: `python -m examples.drafter.score`."""

import os
import tempfile
from pathlib import Path

import torch
from torch import distributed

import harness
from examples.drafter.model import Drafter, make_base
from examples.drafter.train import target_text, train
from harness.adapters import InstalledAdapter
from harness.adapters.sharding import Style
from harness.identity.files import digest_file
from harness.identity.runtime import measure_runtime

ROLES = {"drafter": [], "markov": ["markov"]}
LAYOUT: dict[str, Style] = {
    "blocks.*.qkv": "gather",
    "blocks.*.out_grouped": "group",
    "blocks.*.out": "row",
    "blocks.*.up": "column",
    "blocks.*.down": "row",
    "vocabulary": "gather",
    "markov.project": "gather",
}


def install(folder: Path) -> tuple[Drafter, InstalledAdapter]:
    model = make_base()
    installed = harness.install_adapter(
        model,
        folder,
        fp32_outputs=["vocabulary", "markov.embed", "markov.project", "confidence"],
        shard=LAYOUT if distributed.is_initialized() else None,
    )
    installed.guard.on_change(model.markov.rows.clear)
    return model, installed


def acceptance(model: Drafter) -> tuple[float, float]:
    """The share of drafts that the target accepts, and of those that the drafter is sure of."""
    text = target_text(64, seed=10_000)
    logits, confidence = model(text[:, :-1])
    accepted = (logits.argmax(-1) == text[:, 1:]).float()
    return float(accepted.mean()), float(accepted[confidence > 0].mean())


def identities(installed: InstalledAdapter) -> dict[str, str]:
    sources = {path.name: digest_file(path) for path in sorted(Path(__file__).parent.glob("*.py"))}
    runtime = measure_runtime(None, ["harness", "torch"])
    return installed.identities(ROLES, base={}, config={}, runtime=runtime, sources=sources)


def main() -> None:
    torch.set_num_threads(1)
    if "WORLD_SIZE" in os.environ:
        distributed.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as folder:
        train(Path(folder))
        model, installed = install(Path(folder))
    accepted, when_sure = acceptance(model)
    lines = [f"accepted    {accepted:.1%}; {when_sure:.1%} of the drafts that it was sure of"]
    lines += [f"{role:<11} {identity}" for role, identity in identities(installed).items()]
    lines += [f"arithmetic  {installed.arithmetic}"]

    model.markov.project.weight[0, 0] += 1
    try:
        identities(installed)
    except harness.HarnessError as error:
        lines += [f"after an edit, {len(model.markov.rows)} rows are cached, and: {error}"]
    if os.environ.get("RANK", "0") == "0":
        print(*lines, sep="\n")
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
