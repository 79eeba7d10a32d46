"""A sentence for each finding and remark that is not a difference between two runs."""

import shlex
from collections.abc import Iterable

from harness.cli.render.publishing import describe_rule
from harness.cli.render.text import Row, change, shown, some
from harness.receipts.findings import Finding
from harness.receipts.frozen import remedy
from harness.receipts.omissions import SENTENCES as OMISSIONS

_SENTENCES = {
    "absent": "{name} is absent: bring it back with `dvc pull` or git, or run its stage again",
    "bom": "the BOM has {found} at {name}, and the receipts give {expected}",
    "bom whole": "in the BOM, {name} is not what the receipts give",
    "card": "the card has {found} at {name}, and the receipts give {expected}",
    "card whole": "in the card, {name} is not what the receipts give",
    "cached": "{name} needs `cache: false` in dvc.yaml, or DVC may restore an old one: add it",
    "chosen-on-test": "the rows of its score also chose the adapter, so the score flatters it: "
    "score other rows",
    "claim": "the receipt has {expected} for {name}, and its params and files give {found}",
    "command": "its cmd in dvc.yaml has changed since it ran, to: {found}",
    "conflict": "{name} is {expected} here and {found} in the receipt of {other}: "
    "run the later of the two stages again",
    "contents": "the manifest has {found} for {name}, and the receipts give {expected}",
    "dangling": "{found}: bring that back with `dvc pull`, or mend the link",
    "digest": "{name} is recorded as {expected}, and is {found}: run it again",
    "export-part": "{name} is an export's {found}, which holds none of the adapter, so the "
    "export's score is not its own",
    "extras-unchecked": "{name} has rarer tokenizer files, of which this older receipt has no "
    "digest: run it again to have them checked",
    "fewer-metrics": "its result files differ, and an older receipt has only their plain numbers, "
    "without lists or keys that speak of time: compare the files themselves",
    "file": "{name} has changed: {change}",
    "file added": "{name} was added to the bundle",
    "file removed": "{name} was removed from the bundle",
    "gate": "its verdict is pass, but {name} has {found} where {expected} would pass",
    "identity": "{name} does not follow from the roles and rows in the receipt: run it again",
    "incomplete": "the bundle lacks {name}",
    "interval parts": "after step {step}, the replay has other {parts} than {name}",
    "interval": "step {step} does not follow from the state before it: {name} has another link",
    "kept-failed": "it ran on the receipt {expected} of {name}, whose verdict is fail",
    "kept-step": "{name} is not the state after step {expected}: it differs in {parts}",
    "left-frozen": "it is frozen, so its outputs were taken as recorded: name it to replay it",
    "left-out": "it ran outside DVC, and was not replayed: name it to replay it",
    "link": "{name} is a link or a device that no hub download made, so it was not read",
    "live-code": "it ran {found} from outside the scratch checkout, so this is no test of the "
    "revision: take the project off PYTHONPATH, or uninstall its editable install",
    "lock": "dvc.lock is not from this run, so DVC may bring other files: "
    "restore dvc.lock from git, or run it again",
    "lock path": "{name} would bring another {path} than the receipt names: "
    "restore {name} from git, or run it again",
    "lock-unchecked": "whether DVC would bring {path} as recorded was not checked: "
    "run `dvc pull`, and verify again",
    "lost-receipt": "it cites the receipt {expected} of {name}, which was not found: "
    "fetch the branch or experiment that has it",
    "manifest": "{found}",
    "metric-unchecked": "the mean of {name} follows from its rows' values, but those were not "
    "worked out again: {found}",
    "metrics": "{name} is {found}, and the receipt says {expected}: run it again",
    "misnamed": "{name} should be named {expected}.json: rename or remove it",
    "missing": "{name} is missing: run `dvc repro`",
    "near-match": "{name} has the LoRA tensors of adapter {expected}, but other heads or another "
    "config: it is {found}, and that adapter's scores are not its own; score it anew",
    "near-match meaning": "{name} has the tensors of adapter {expected}, but another harness.json "
    "or tokenizer, so that adapter's scores are not its own; "
    "`harness diff` on the two folders shows how",
    "no-history": "no history was searched: {found}; run this in a git clone of the project",
    "no-receipts": "there are no receipts, so nothing holds: run `dvc repro` or `harness run`",
    "no-tokenizer": "{name} lacks the tokenizer that lay with the adapter then: "
    "`harness get` brings the whole folder",
    "nondeterministic": "SAME INPUTS, OTHER OUTPUTS in the receipt {found}: "
    "look for an input that is not declared, or a seed that is not set",
    "not-replayed": "it left no receipt, and `{name}` ended with status {found}: see its output",
    "note-unchecked": "the receipt {found} does not say which harness.json it was scored with: "
    "score the adapter anew to be sure",
    "orphan": "{name} is from a stage that dvc.yaml no longer records: remove it",
    "other-curve": "it only looked at the validation rows, and the two runs looked at other "
    "rows or steps, so the curves of validation loss were not compared",
    "other-harness": "the run names another harness than this one, which may alone give other "
    "bits: check again with the release that it names",
    "other-libraries": "under other versions of {found}, the adapter's {parts} cannot be compared: "
    "install the run's versions",
    "other-note": "the receipt {found} scored these tensors with another harness.json or "
    "tokenizer, so it is left out: audit that receipt to see it",
    "other-runtime": "its bits repeat only on its own runtime, so nothing was replayed",
    "other-source": "this revision's {name} is not the one that the receipt names: "
    "`harness audit` gives the commit to pass to --rev",
    "outdated": "{name} has changed since it ran, which a diff of receipts does not show: "
    "run it again",
    "outside": "its input {name} ({expected}) has no path in the receipt, so it was not checked: "
    "compare it with `harness id`",
    "own-harness": "this harness is a part of the project, so the author's code did the check: "
    "use one that you installed yourself",
    "param": "{name} {change}",
    "put-back": "its rerun did not finish, so the run {expected} and its files were put back",
    "resumed": "it was resumed on another runtime, so no rerun is said to give the same bits",
    "resumed portable": "it was resumed on another runtime, which changes no portable bit",
    "retimed": "the receipts differ only in bytes that are not compared, such as clock times, "
    "logs, or how an adapter's config was saved",
    "same-tensors": "the bytes differ, and the tensors are identical",
    "score": "{name} is {found} in the receipt, and works out as {expected}: run it again",
    "shallow": "this clone is shallow, so older receipts were not seen: `git fetch --unshallow`",
    "signature": "{name} did not sign this bundle",
    "signature absent": "the bundle has no signature, so {name} cannot vouch for it",
    "signature other": "{name} is damaged, or is a signature of other files",
    "skipped": "skipped looking inside {name}: not at hand for {sides}; try `dvc fetch`",
    "start": "{name} is not the start that train.seed {expected} gives",
    "stretch": "{found}: restore receipts/kept from git, or train again",
    "undeclared": "{name} was written outside DVC, and not by this stage: run `dvc repro -f`",
    "unexplained": "the receipt {found} has other outputs, and its inputs may differ in what the "
    "receipts leave out: {hidden}",
    "ungated": "ungated: no gate that passed on its device and packages is among its ancestors; "
    "the pipeline's stages run the gates, and `harness run` can cite `harness check --receipt`",
    "unkept": "it ran on the receipt {expected} of {name}, which is not intact in receipts/kept",
    "unknown": "no receipt names {name}: fetch the branch or experiment that made it",
    "unreadable": "{found}",
    "unrecorded": "dvc.yaml declares {name}, of which the receipt has no record: run it again",
    "unrepeatable": "it was resumed on another runtime, so it cannot be run again as it ran: "
    "replay a later stage, which takes its outputs as recorded",
    "unrepeatable hidden": "its receipt lacks {hidden}, so it cannot be run from there: "
    "repeat its command yourself, then run `harness diff`",
    "unsearched": "no receipt in this shallow clone names {name}: `git fetch --unshallow`",
    "upstream": "it cites {expected} for {name}, now {found}: run it again",
    "withheld": "{found}; then check again with the same --seed or --steps",
}
"""By kind; or by kind and a detail, for a finding that has that detail."""
_WITH_A_MESSAGE = (
    "unreadable",
    "dangling",
    "no-history",
    "stretch",
    "live-code",
    "manifest",
    "metric-unchecked",
    "other-libraries",
    "withheld",
)
_UNDO_OR_RERUN = ("artifact", "command", "param", "source", "stale")


def _sentence(finding: Finding) -> str:
    text = _special(finding)
    if text is None:
        # An error's own message is given whole.
        whole = finding.kind in _WITH_A_MESSAGE
        keys = (*(f"{finding.kind} {detail}" for detail in finding.details), finding.kind)
        text = next(_SENTENCES[key] for key in keys if key in _SENTENCES).format(
            name=finding.name,
            expected=finding.expected if finding.kind == "misnamed" else shown(finding.expected),
            found=finding.found if whole else shown(finding.found),
            change=change(finding.expected, finding.found),
            other=finding.details.get("other"),
            path=finding.details.get("path"),
            hidden=some(finding.details.get("hidden", ())),
            step=finding.details.get("step"),
            parts=some(finding.details.get("parts", ())),
            sides=some(finding.details.get("sides", ())),
        )
    if finding.details.get("frozen") and finding.kind != "absent":
        text = f"{text}; {remedy(finding)}"
    elif finding.kind in _UNDO_OR_RERUN and not finding.details.get("submodule"):
        text = f"{text}; undo that, or run it again"
    side = finding.details.get("side")
    return f"in {side}: {text}" if side else text


def rows_of(findings: Iterable[Finding], label: str | None = None) -> list[Row]:
    """A sentence that several stages share is said once."""
    stages: dict[tuple[str, str], list[str]] = {}
    findings = list(findings)
    runtime = dict.fromkeys(
        f"{f.name} {change(f.expected, f.found)}" for f in findings if f.kind == "runtime"
    )
    for finding in findings:
        kind = "allowed" if finding.details.get("allowed") else finding.kind
        kind = "segment" if kind == "stretch" else kind  # the JSON keeps the released word
        if finding.kind == "runtime":
            text = f"the runtime here differs: {some(runtime)}"
        elif finding.kind == "lock-unchecked":
            paths = (f.details["path"] for f in findings if f.kind == finding.kind)
            text = _SENTENCES[finding.kind].format(path=some(dict.fromkeys(paths)))
        elif finding.kind == "frozen":
            text = _moved_on(
                [f for f in findings if (f.kind, f.stage) == ("frozen", finding.stage)]
            )
        else:
            text = _sentence(finding)
        stages.setdefault((label or kind, text), []).append(finding.stage)
    return [(kind, some(dict.fromkeys(names), 6), text) for (kind, text), names in stages.items()]


def _moved_on(remarks: list[Finding]) -> str:
    params = [remark for remark in remarks if remark.details["of"] == "param"]
    sources = [remark.name for remark in remarks if remark.details["of"] == "source"]
    parts = [f"{param.name} {change(param.expected, param.found)}" for param in params]
    parts += [f"the code in {some(sources, 2)}"] if sources else []
    parts += [r.name for r in remarks if r.details["of"] not in ("param", "source")]
    return f"it is frozen, and holds as it ran; changed since: {some(parts, 8)}"


def _special(finding: Finding) -> str | None:
    name, details = finding.name, finding.details
    if finding.kind in OMISSIONS:
        return OMISSIONS[finding.kind].format(found=some(finding.found))
    match finding.kind:
        case _ if details.get("submodule"):
            return f"{name} is in a submodule: run `git submodule update --init --recursive`"
        case "artifact" | "absent" if "path" in details:
            return _external_input(finding)
        case "source" | "stale" | "artifact":
            return _changed_file(finding)
        case "unmet" | "unchecked":
            return describe_rule(finding)
        case "not-recomputed" if details.get("bundled"):
            return f"its {name} are the receipt's word, as the bundle has no predictions"
        case "uncommitted" if details.get("unnamed"):
            return "no commit is named for its code"
        case "not-recomputed" if finding.expected is None:
            return f"its {name} were not recomputed: for that, write a predictions.jsonl too"
        case "not-recomputed":
            return (
                f"its {name} were not recomputed, as there are no intact predictions: "
                f"bring them back with `dvc pull {shlex.quote(finding.expected)}`, or with git"
            )
        case "altered":
            fields = f" at {some(details['fields'])}" if details.get("fields") else ""
            return f"{name} was changed after it was written{fields}: restore it from git"
        case "failed":
            return f"its verdict is fail: {failures(finding)}; mend that, and run it again"
        case "upstream" if finding.found is None:
            return f"it rests on {name}, which has no receipt: run {name}, then this, again"
        case "uncommitted":
            files = details["files"]
            why = f"none has this {some(files)}" if files else "none has them all together"
            return f"no commit holds its sources: {why}; commit the code as it ran"
    return None


def failures(finding: Finding) -> str:
    listed = finding.details.get("failures")
    return "; ".join(map(str, listed)) if listed and isinstance(listed, list) else "no reason given"


def _external_input(finding: Finding) -> str:
    path, parts = finding.details["path"], finding.details.get("parts")
    if path is None:
        return f"it read {finding.name}, which the params no longer name"
    where = f"{finding.name} ({path})"
    if finding.kind == "absent":
        how = "is no longer as it was recorded" if finding.details.get("other") else "is absent"
        return f"{where} {how}: bring it back, with `dvc pull` if DVC has it"
    if parts is None:
        return f"{where} has changed: {finding.found}"
    how = f"other {some(parts)}" if parts else change(finding.expected, finding.found)
    return f"{where} has changed: {how}"


def _changed_file(finding: Finding) -> str:
    if finding.expected is None:
        text = f"{finding.name} is new since it ran"
    elif finding.found is None:
        text = f"{finding.name} is gone"
    elif finding.details.get("line_endings"):
        text = f"{finding.name} differs only in its line endings"
    else:
        text = f"{finding.name} has changed: {change(finding.expected, finding.found)}"
    if finding.kind == "stale":
        return (
            f"{text}; the receipt is stale, and holds the code of {finding.details['commit'][:8]}"
        )
    if finding.kind == "source":
        where = "this shallow clone" if finding.details.get("shallow") else "this branch"
        return f"{text}; no commit of {where} holds the code that ran"
    return text
