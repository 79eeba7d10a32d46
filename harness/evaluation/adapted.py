"""A base with its adapter installed, ready to be scored or asked; and the record of what ran."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from attrs import evolve, frozen
from torch import distributed

from harness.adapters import install_adapter
from harness.adapters.folder import AdapterFolder, read_adapter
from harness.config import GENERIC
from harness.data.tokens import identify_tokenizer
from harness.errors import HarnessError, KernelDidNotRun, UsageError
from harness.evaluation.loading import (
    choose_placement,
    fit_vocabulary,
    load_for_scoring,
    output_layer_names,
    require_same_base,
    require_same_format,
)
from harness.evaluation.scorers import SCORERS
from harness.evaluation.scorers.interface import Adapted, Job, Scorer
from harness.identity.base import identify_base_cached
from harness.kernels.packages import pytorch_alone
from harness.kernels.portable import PORTABLE
from harness.kernels.usage import Usage
from harness.models.families import family_of, name_family
from harness.models.loading import load_base
from harness.receipts.results import KernelCalls
from harness.recording.stage import Run

BACKBONE = "backbone"


@frozen
class Loaded:
    job: Job
    scorer: Scorer
    adapted: Adapted
    base: dict[str, str]
    """The digests of its files."""

    @contextmanager
    def bound(self) -> Iterator[Usage]:
        """A model that no family binds runs as transformers ships it, on PyTorch's operators."""
        job, family = self.job, family_of(self.adapted.model)
        if not family.is_bound or (self.scorer.auto_class and not family.own_kernels("torch")):
            with pytorch_alone():
                yield Usage({})
            return
        family.prepare(self.adapted.model)
        with family.bind(family.backends(job.use, job.device, "bf16"), job.device) as usage:
            yield usage
        usage.require_ran(backward=False)

    def describe(self, run: Run[Any], usage: Usage, **config: Any) -> dict[str, Any]:
        """The results that say what computed the predictions. `config` goes into the identities."""
        scorer, installed = self.scorer, self.adapted.installed
        delta = self._delta_usage()
        # The adapter digest does not cover what its logits are called, nor how its rows are made.
        form = scorer.describe_format(installed.note)
        config |= {"classes": scorer.classes} | ({"format": form} if form else {})
        roles = {role_of(head): own for head, own in scorer.roles(self.adapted).items()}
        identities = installed.identities(
            {BACKBONE: [], **roles},
            base=self.base,
            config=run.inputs.config | config,
            runtime=run.runtime(),
            sources=run.inputs.sources,
        )
        return {
            "adapter": installed.digest,
            "base": self.base | installed.base_digests,
            "family": name_family(self.adapted.model),
            "task": scorer.name,
            "arithmetic": installed.arithmetic,
            "install": installed.details,
            "identities": identities,
            "backends": usage.summary() | delta,
            "format": form or None,
        }

    def _delta_usage(self) -> dict[str, KernelCalls]:
        settings, layers = self.job.settings, self.adapted.installed.layers.values()
        backend = PORTABLE if self.job.use == PORTABLE else settings.delta
        used = KernelCalls(backend=backend, calls=sum(layer.calls for layer in layers))
        if layers and not used.calls:
            raise HarnessError("no adapted layer ran, so this would be the base's score")
        if settings.delta == "fused":  # a layer with an FP32 weight or input is still composed
            used = evolve(used, fused_products=sum(layer.fused_products for layer in layers))
            if not used.fused_products:
                raise KernelDidNotRun(
                    "no layer of this model multiplies BF16 by BF16, so none is fused"
                )
        return {"delta": used} if settings.arithmetic == "native" else {}


def load_adapted(job: Job) -> Loaded:
    """With a process group, every rank calls this, and the model is sharded over them."""
    if job.device == "cpu" and (job.settings.graphs or job.settings.delta == "fused"):
        raise UsageError("CUDA graphs and the fused delta kernel need the device cuda")
    if job.settings.graphs and distributed.is_initialized():
        raise UsageError("CUDA graphs run on one rank only")
    base, adapter = identify_base_cached(job.base), read_adapter(job.adapter)
    job = evolve(job, generic=job.generic or adapter.note.family == GENERIC)
    if job.generic and job.settings.graphs:
        raise UsageError("a CUDA graph cannot hold the generic family's code: turn graphs off")
    if job.format:
        require_same_format(adapter.note.format, job.format)
    scorer = SCORERS[job.task](job, adapter)
    base = base | {"tokenizer": identify_tokenizer(scorer.tokenizer_place)}
    require_same_base(base, adapter.note)
    return Loaded(job, scorer, _install(job, adapter, scorer), base)


def role_of(head: str) -> str:
    return f"heads.{head}" if head == BACKBONE else head


def _install(job: Job, adapter: AdapterFolder, scorer: Scorer) -> Adapted:
    wanted = job.settings.base_format
    placement = choose_placement(job.base, adapter.note, wanted, job.device, job.shards)
    if scorer.auto_class:
        options = scorer.config_changes()
        options |= {"round_base": job.round_base, "placement": placement}
        model = load_for_scoring(job.base, scorer.auto_class, **options)
        if job.generic:
            family_of(model, generic=True).prepare(model)
    else:
        base = load_base(
            job.base,
            head=scorer.uses_output_layer,
            round_to_bf16=job.round_base,
            remote_code=job.remote_code,
            generic=job.generic,
            placement=placement,
        )
        model = base.place(job.device if placement else "cpu", "bf16").model
    if job.source:
        job.source.label(model)
    resized = fit_vocabulary(model, adapter)
    installed = install_adapter(
        model,
        job.adapter,
        arithmetic=job.settings.arithmetic,
        fused=job.settings.delta == "fused",
        fp32_outputs=output_layer_names(model) if scorer.uses_output_layer else [],
        base_name=job.base_name,
        shard="auto" if distributed.is_initialized() and not job.shards else None,
        device=job.device,
        base_format=wanted,
    )
    installed.details |= resized
    return Adapted(model, installed, job.settings, job.device)
