"""What a training's receipt says of its params and its steps, and whether that hangs together."""

from collections.abc import Iterator

from attrs import frozen

from harness.config.structuring import structure, unstructure
from harness.errors import CannotTell, HarnessError, UsageError
from harness.identity.canonical import jsonable
from harness.identity.files import read_limited
from harness.identity.packages import ALL_PACKAGES
from harness.identity.runtime import measure_runtime, require_device
from harness.identity.strict_json import read_object
from harness.kernels import portable
from harness.models.determinism import set_determinism
from harness.pipeline.training_setup import Config
from harness.project.layout import SNAPSHOTS, STEPS
from harness.project.params import flatten, flatten_filled, nest
from harness.receipts.findings import Finding, differences
from harness.receipts.frozen import is_repeatable
from harness.receipts.portable import portable_version
from harness.receipts.receipt import Receipt
from harness.receipts.redaction import redact
from harness.spot_check.recorded import Recorded
from harness.training import snapshots

_MAX_STEPS_BYTES = 1 << 30


@frozen
class Steps:
    lines: list[str]
    """Those of steps.csv, without its header."""
    snapshots: list[int]
    kept: int
    """The step whose weights are the adapter."""


def read_config(receipt: Receipt) -> Config:
    """From the params, which are what a reviewer reads."""
    if receipt.verdict != "pass":
        raise HarnessError(f"the verdict of {receipt.stage} is fail")
    if f"{SNAPSHOTS}/{snapshots.snapshot_name(0)}" not in receipt.outputs:
        raise CannotTell(
            f"{receipt.stage} kept no snapshots: set train.snapshot_every and train again, or "
            "replay all of it, without --sample and --steps"
        )
    if not is_repeatable(receipt):
        raise CannotTell("it was resumed on another runtime, so no one runtime gives its bits")
    try:
        config = structure(nest(receipt.inputs.params), Config, "its params")
    except (UsageError, TypeError, ValueError, AttributeError) as error:  # they may be any JSON
        raise CannotTell(f"this harness cannot train as {receipt.stage} did: {error}") from None
    if config.runtime.portable and portable_version(receipt) != portable.VERSION:
        raise CannotTell(
            f"its portable arithmetic is of version {portable_version(receipt)}, and this "
            f"harness has {portable.VERSION}"
        )
    if config.model.remote_code:
        raise CannotTell(
            "it ran the base's own code (model.remote_code), and a spot check runs none but "
            "this harness's: read that code, and replay without --sample and --steps"
        )
    return config


def config_differences(receipt: Receipt, config: Config) -> Iterator[Finding]:
    """A later harness may have more params, which are then at their defaults."""
    recorded, ours = flatten(receipt.inputs.config), flatten(redact(jsonable(unstructure(config))))
    return differences("claim", receipt.stage, recorded, {key: ours.get(key) for key in recorded})


def runtime_differences(receipt: Receipt, config: Config) -> list[Finding]:
    """It sets this process up as the run was. The run's own harness has no say."""
    try:
        require_device(config.runtime.device)
    except UsageError:
        return [Finding("runtime", receipt.stage, "device", config.runtime.device, "cpu")]
    set_determinism(config.runtime, config.train.seed)
    here = measure_runtime(config.runtime, ALL_PACKAGES)
    changes = differences(
        "runtime", receipt.stage, *map(flatten_filled, (receipt.inputs.runtime, here))
    )
    return [change for change in changes if not change.name.startswith("packages.harness.")]


def read_steps(run: Recorded, rows: int) -> Steps:
    """Raises unless the snapshots cut all the steps that the params ask for into intervals."""
    train, results = run.config.train, run.receipt.training
    index = read_object(run.input(f"{SNAPSHOTS}/{snapshots.INDEX}"))
    if index.get("version") != snapshots.VERSION:
        raise CannotTell(f"its snapshots are of version {index.get('version')}: upgrade harness")
    lines = read_limited(run.input(STEPS), _MAX_STEPS_BYTES).decode(errors="replace").splitlines()
    last, planned = results.steps, train.steps_in_run(rows)
    if not (last == planned or (train.patience and 0 < last < planned)):
        raise HarnessError(f"the receipt has {last:,} steps, and its params ask for {planned:,}")
    if len(lines) != last + 1 or not lines[-1].endswith(f",{results.chain}"):
        raise HarnessError(f"{STEPS} does not have the receipt's {last:,} steps and last link")
    kept = results.validation.kept_step if results.validation else last
    if not (kept == last or (train.select == "best" and 0 < kept < last)):
        raise HarnessError(f"the receipt keeps step {kept:,}, which its params do not allow")
    kept_link = results.validation.extra.get("kept_link") if results.validation else results.chain
    if not lines[kept].endswith(f",{kept_link}"):
        raise HarnessError(f"the receipt's kept_link is not that of step {kept:,}")
    steps = snapshots.snapshot_steps(train.snapshot_every or last, last, kept)
    listed = {name.removeprefix(f"{SNAPSHOTS}/") for name in run.receipt.outputs}
    if index.get("steps") != steps or not listed.issuperset(map(snapshots.snapshot_name, steps)):
        raise HarnessError("the receipt's snapshots are not those that its params ask for")
    return Steps(lines[1:], steps, kept)
