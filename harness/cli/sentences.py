"""A sentence for each finding and remark that is not a difference between two runs."""

from collections.abc import Iterable

from harness.cli.words import Row, change, shown, some
from harness.receipts.finding import Finding
from harness.receipts.frozen import remedy

_SENTENCES = {
    "absent": "{name} is absent: try `dvc pull`",
    "cached": "{name} needs `cache: false` in dvc.yaml, or DVC may restore an old one",
    "command": "its cmd in dvc.yaml has changed since it ran; it is now: {found}",
    "conflict": "{name} is {expected} here and {found} in the receipt of {other}",
    "dangling": "{found}",
    "digest": "{name} is recorded as {expected}, and is {found}",
    "identity": "{name} does not follow from the roles and rows in the receipt",
    "kept-failed": "it ran on the receipt {expected} of {name}, whose verdict is fail",
    "left-frozen": "it is frozen, so its outputs were taken as recorded: name it to replay it",
    "lock": "dvc.lock is not from this run, so DVC would bring other files: run `dvc repro`",
    "lost-receipt": "it cites the receipt {expected} of {name}, which was not found",
    "metrics": "{name} is {found}, and the receipt says {expected}",
    "misnamed": "{name} should be named {expected}.json",
    "missing": "{name} is missing: run `dvc repro`",
    "near-match": "{name} has the LoRA tensors of adapter {expected}, but other heads or another "
    "config: it is {found}, and that adapter's scores are not its own",
    "no-history": "no history was searched: {found}",
    "no-receipts": "there are no receipts, so nothing holds",
    "nondeterministic": "SAME INPUTS, OTHER OUTPUTS in the receipt {found}",
    "not-recomputed": "its {name} were not recomputed: there are no intact predictions",
    "not-replayed": "it left no receipt; `dvc repro` ended with status {found}",
    "orphan": "{name} is from a stage that dvc.yaml no longer records: remove it",
    "other-source": "this revision's {name} is not the one that the receipt names",
    "outdated": "{name} has changed since it ran, which a diff of receipts does not show",
    "outside": "its input {name} ({expected}) is named by its role, so it was not checked",
    "param": "{name} {change}",
    "put-back": "its rerun did not finish, so the run {expected} and its files were put back",
    "resumed": "it was resumed on another runtime, so no rerun is said to give the same bits",
    "retimed": "the receipts differ only in clock times, or in how an adapter's config was saved",
    "same-tensors": "the bytes differ, and the tensors are identical",
    "score": "{name} is {found} in the receipt, and works out as {expected}",
    "shallow": "this clone is shallow, so older receipts were not seen: `git fetch --unshallow`",
    "stretch": "{found}",
    "undeclared": "{name} was written outside DVC, and not by this stage: run `dvc repro -f`",
    "ungated": "ungated: no gate that passed on its device and packages is among its ancestors",
    "unkept": "it ran on the receipt {expected} of {name}, which is not intact in receipts/kept",
    "unknown": "no receipt names {name}",
    "unreadable": "{found}",
    "unrecorded": "dvc.yaml declares {name}, of which the receipt has no record",
    "unrepeatable": "it was resumed on another runtime, so it cannot be run again as it ran",
    "unsearched": "no receipt in this shallow clone names {name}",
}


def _sentence(finding: Finding) -> str:
    text = _special(finding)
    if text is None:
        # An error's own message is given whole.
        whole = finding.kind in ("unreadable", "dangling", "no-history", "stretch")
        text = _SENTENCES[finding.kind].format(
            name=finding.name,
            expected=finding.expected if finding.kind == "misnamed" else shown(finding.expected),
            found=finding.found if whole else shown(finding.found),
            change=change(finding.expected, finding.found),
            other=finding.details.get("other"),
        )
    if finding.details.get("frozen") and finding.kind != "absent":
        text = f"{text}; {remedy(finding)}"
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
        if finding.kind == "runtime":
            text = f"the runtime here differs: {some(runtime)}"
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
    match finding.kind:
        case "artifact" | "absent" if "path" in details:
            return _named_input(finding)
        case "source" | "stale" | "artifact":
            return _changed_file(finding)
        case "altered":
            fields = f" at {some(details['fields'])}" if details.get("fields") else ""
            return f"{name} was changed after it was written{fields}: its id no longer matches"
        case "failed":
            return f"its verdict is fail: {failures(finding)}"
        case "upstream" if finding.found is None:
            return f"it rests on {name}, which has no receipt"
        case "upstream":
            return f"it cites {shown(finding.expected)} for {name}, now {shown(finding.found)}"
        case "uncommitted" if details["files"]:
            return f"no commit holds its sources: none has this {some(details['files'])}"
        case "uncommitted":
            return "no commit holds its sources: each is in some commit, but none has them all"
        case "skipped":
            return f"skipped looking inside {name}: not at hand for {some(details['sides'])}"
    return None


def failures(finding: Finding) -> str:
    listed = finding.details.get("failures")
    return "; ".join(map(str, listed)) if listed and isinstance(listed, list) else "no reason given"


def _named_input(finding: Finding) -> str:
    path, parts = finding.details["path"], finding.details.get("parts")
    if path is None:
        return f"it read {finding.name}, which the params no longer name"
    named = f"{finding.name} ({path})"
    if finding.kind == "absent":
        other = finding.details.get("other")
        return f"{named} is no longer as it was recorded" if other else f"{named} is absent"
    if parts is None:
        return f"{named} has changed: {finding.found}"
    how = f"other {some(parts)}" if parts else change(finding.expected, finding.found)
    return f"{named} has changed: {how}"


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
