"""What the names in `train.targets` mean in one base. Nothing here asks PEFT."""

from collections.abc import Collection, Iterable, Sequence

from attrs import frozen
from torch import nn

from harness.errors import UsageError
from harness.kernels import experts
from harness.models.loading import Base
from harness.models.quantization import ends_in
from harness.training.config import ALL_LINEAR


@frozen
class Targets:
    modules: list[str]
    """PEFT's `target_modules`: linear layers."""
    parameters: list[str]
    """PEFT's `target_parameters`: stacks of routed experts."""


def lora_targets(base: Base, names: Sequence[str] | None) -> Targets:
    """As in PEFT, a name matches the end of a module's. PEFT is silent if only some match."""
    known, stacks = base.family.lora_targets(base.backbone), _stacks(base.backbone)
    modules = dict(base.backbone.named_modules())
    linear, routed = set[str](), set[str]()
    for name in names or [ALL_LINEAR]:
        matched = _ending_in([name], modules)
        others = sorted(set(matched) - set(_ending_in(known, matched)), key=matched.index)
        if name.lower() == ALL_LINEAR:
            linear.update(known)
        elif matched and all(experts.is_experts(modules[path]) for path in matched):
            own = (stack for path in matched for stack in experts.stack_names(modules[path]))
            routed.update(f"{name}.{stack}" for stack in own)
        elif "." in name and _ending_in([name], stacks):
            routed.add(name)
        elif matched and not others:
            # The family's longer name, for PEFT may take a bare one to mean the routed experts.
            fitting = (entry for entry in known if _ending_in([entry], matched))
            linear.update(max(name, entry, key=len) for entry in fitting)
        else:
            raise _refusal(name, modules[others[0]] if others else None, known, stacks)
    for path in _ending_in(routed, stacks):
        experts.activation_of(modules[path.rpartition(".")[0]])
    return Targets(sorted(linear), sorted(routed))


def adapted_names(base: Base, names: Sequence[str] | None) -> set[str]:
    """The layers of a backbone with no adapter yet. A stack is `<its module>.<its parameter>`."""
    targets, modules = lora_targets(base, names), dict(base.backbone.named_modules())
    stacks = _stacks(base.backbone)
    return {*_ending_in(targets.modules, modules), *_ending_in(targets.parameters, stacks)}


def _stacks(backbone: nn.Module) -> list[str]:
    layers = ((name, m) for name, m in backbone.named_modules() if experts.is_experts(m))
    return [f"{name}.{stack}" for name, layer in layers for stack in experts.stack_names(layer)]


def _ending_in(names: Collection[str], paths: Iterable[str]) -> list[str]:
    return [path for path in paths if ends_in(path, names)]


def _refusal(
    name: str, found: nn.Module | None, known: Sequence[str], stacks: Sequence[str]
) -> UsageError:
    problem = "matches no layer that can be adapted (the output layer stays frozen)"
    if found is not None:
        problem = f"names a layer that cannot be adapted ({type(found).__name__})"
    routed = sorted({".".join(path.split(".")[-2:]) for path in stacks})
    return UsageError(
        f"train.targets: {name!r} {problem}; give {ALL_LINEAR}, or a list of some of these: "
        f"[{', '.join(known)}]"
        + (f"; for the routed experts, add some of [{', '.join(routed)}]" if routed else "")
    )
