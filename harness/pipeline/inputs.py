"""What `train` and `evaluate` both read: the base, its tokenizer, and the format of rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from attrs import evolve

from harness.config import TINY, Data
from harness.data.examples import digest_rows, read_examples
from harness.data.tokens import identify_tokenizer, load_tokenizer
from harness.errors import UsageError
from harness.gates.require import require_gated_launches, require_planned_launches
from harness.identity.base import identify_base_cached
from harness.kernels.launch.launches import Launches
from harness.kernels.launch.plan import read_plan
from harness.models.families import family_of
from harness.models.families.interface import ModelFamily
from harness.models.fsdp import Shards
from harness.models.loading import Base, load_base
from harness.models.placement import Placement
from harness.models.quantization import SENSITIVE, is_stored_in_nf4, require_declared
from harness.project.layout import ROWS, TOKENIZER, VALIDATION_ROWS, VALIDATION_SHARE
from harness.project.params import select_params
from harness.receipts import external_inputs
from harness.receipts.frozen import TINY_MODEL
from harness.recording.stage import Run
from harness.tasks import TASKS
from harness.tasks.interface import Format

_ROLE = "data.validation"


class Inputs(Protocol):
    """A stage's `Run`, or a recorded run that is being checked."""

    @property
    def config(self) -> Any: ...

    @property
    def outside(self) -> dict[str, Path]: ...

    def input(self, path: str | Path) -> Path: ...


def named_inputs(config: Any) -> external_inputs.PathsByRole:
    template = external_inputs.chat_template_file(config.data)
    plan = external_inputs.plan_file(config.kernels)
    return external_inputs.base_folder(config.model) | template | plan


def training_inputs(config: Any) -> external_inputs.PathsByRole:
    chooses = config.train.is_chosen_on_validation
    return named_inputs(config) | (_validation_file(config.data) if chooses else {})


def _validation_file(data: Data) -> external_inputs.PathsByRole:
    return {role: path for role, path in external_inputs.data_files(data).items() if role == _ROLE}


def base_folder(run: Inputs) -> Path:
    is_tiny = run.config.model.base == TINY
    return run.input(TINY_MODEL) if is_tiny else run.outside[external_inputs.BASE]


def tokenizer_place(run: Inputs) -> Path:
    is_tiny = run.config.model.base == TINY
    return run.input(TOKENIZER) if is_tiny else base_folder(run)


def read_split(run: Inputs, name: str) -> Sequence[Any]:
    return _read_rows(run, f"{ROWS}/{name}.jsonl")


def validation_for_training(run: Run[Any]) -> tuple[Sequence[Any], str]:
    """The rows, and their digest. Only if they choose the weights is their file an input."""
    data = run.config.data
    if VALIDATION_ROWS in run.inputs.artifacts:  # an older dvc.yaml
        rows = read_split(run, "validation")
    elif isinstance(data.validation, float):
        rows = _read_rows(run, VALIDATION_SHARE)
    else:
        data = evolve(data, validation=data.validation or select_params(Path(), [_ROLE]).get(_ROLE))
        path = _validation_file(data).get(_ROLE)
        rows = TASKS[data.task].read(path, data) if path else []
    if not rows:
        raise UsageError("train.validate_every needs rows: set data.validation")
    return rows, digest_rows(rows)


def _read_rows(run: Inputs, name: str) -> Sequence[Any]:
    return read_examples(run.input(name), TASKS[run.config.data.task].example_type)


def load_identified_base(run: Inputs, shards: Shards | None = None) -> tuple[Base, dict[str, str]]:
    """On its device, with the digests of its files, its tokenizer and its tensors as loaded."""
    folder, model, device = base_folder(run), run.config.model, run.config.runtime.device
    require_declared(folder, model.quantize)
    skip_modules = SENSITIVE if model.quantize and not is_stored_in_nf4(folder) else None
    base = load_base(
        folder,
        head=TASKS[run.config.data.task].uses_output_layer,
        round_to_bf16=model.round_to_bf16,
        remote_code=model.remote_code,
        generic=model.is_generic,
        placement=Placement(device, skip_modules, shards) if model.quantize or shards else None,
    )
    tokenizer = {"tokenizer": identify_tokenizer(tokenizer_place(run))}
    return base, identify_base_cached(folder) | tokenizer | base.identify(device)


def row_format(run: Inputs) -> Format:
    tokenizer = load_tokenizer(tokenizer_place(run), remote_code=run.config.model.remote_code)
    data, template = run.config.data, run.outside.get(external_inputs.CHAT_TEMPLATE)
    return TASKS[data.task].make_format(data, tokenizer, template)


def base_family(run: Inputs) -> ModelFamily:
    return family_of(base_folder(run), generic=run.config.model.is_generic)


def backends_in_use(run: Inputs, precision: str, delta: str | None = None) -> dict[str, str]:
    runtime = run.config.runtime
    return base_family(run).backends(
        run.config.kernels.in_use(runtime), runtime.device, precision, delta
    )


def require_checked_launches(run: Run[Any], launches: Launches, precision: str) -> None:
    require_gated_launches(run.upstream, launches)
    require_planned_launches(planned_configs(run, precision), launches)


def planned_configs(run: Inputs, precision: str) -> dict[str, str]:
    """A plan is timed and gated in BF16, so in FP32 the fixed rule chooses."""
    configs = read_plan(run.outside.get(external_inputs.PLAN), run.config.runtime.device)
    return configs if precision == "bf16" else {}
