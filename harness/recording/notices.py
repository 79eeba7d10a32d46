"""What a run tells its user of the things that its receipt leaves out."""

import logging
from collections.abc import Iterable, Mapping, Sequence

from harness.errors import first_few
from harness.project.dvc_yaml import Declaration, Project, is_within
from harness.project.params import flatten
from harness.receipts.omissions import SENTENCES, leftovers_of, omissions
from harness.receipts.receipt import Inputs, Receipt
from harness.receipts.redaction import REDACTED, redact

logger = logging.getLogger(__name__)

_MOST_NAMED = 5


def say_before(
    project: Project, declared: Declaration, inputs: Inputs, upstream: Mapping[str, Receipt]
) -> None:
    """These may be a reason to stop the run, so they come before the work."""
    _say_omissions(Receipt(declared.name, "pass", inputs, {}, {}), ["hidden"])
    _say_skipped(project, declared, declared.file_deps)
    for cited in upstream.values():
        if older := [name for name in leftovers_of(cited) if name in inputs.artifacts]:
            _say(
                declared.name, "it reads {found}, which the run that it cites did not write", older
            )
    written, hidden = flatten(inputs.params), flatten(redact(inputs.params))
    if secrets := [key for key in written if written[key] != hidden[key]]:
        sentence = "params are recorded as written, and {found} may hold a secret"
        _say(declared.name, f"{sentence}: pass secrets in the environment", secrets)


def say_after(project: Project, declared: Declaration, receipt: Receipt) -> None:
    if receipt.verdict != "pass":
        return
    _say_omissions(receipt, SENTENCES.keys() - {"hidden"})
    _say_skipped(project, declared, declared.file_outs)
    if hidden := [key for key, value in flatten(receipt.results).items() if REDACTED in str(value)]:
        _say(receipt.stage, "the receipt hides a secret in the result {found}", hidden)


def say_deps_to_add(declared: Declaration, code: Iterable[str]) -> None:
    if lacking := [name for name in code if not is_within(name, declared.deps)]:
        advice = (
            f"DVC will not run it again when this code changes. {declared.deps_to_add(lacking)}"
        )
        logger.warning(f"{declared.name}: note: {advice}")


def _say_omissions(receipt: Receipt, kinds: Iterable[str]) -> None:
    for remark in omissions(receipt):
        if remark.kind in kinds:
            _say(receipt.stage, SENTENCES[remark.kind], remark.found)


def _say_skipped(project: Project, declared: Declaration, paths: Sequence[str]) -> None:
    names = project.files_under(paths) if declared.address else []
    skipped = [name for name in names if project.skips(declared, name) and "/." not in f"/{name}"]
    if skipped:  # but for hidden files, such as an editor's or git's
        _say(declared.name, "the receipt leaves out {found}, which DVC ignores", skipped)


def _say(stage: str, sentence: str, names: Sequence[str]) -> None:
    # Quoted, so that a control character in a name stays text.
    listed = first_few([repr(name[:200]) for name in names], _MOST_NAMED)
    logger.warning(f"{stage}: note: {sentence.format(found=listed)}")
