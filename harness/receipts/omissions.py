"""What a receipt leaves out, and so cannot vouch for. The run says it, and so do the reviews."""

import re
from collections.abc import Iterator

from harness.project.dvc_yaml import is_within
from harness.project.params import flatten
from harness.receipts.findings import Finding
from harness.receipts.receipt import Receipt
from harness.receipts.redaction import OUTSIDE, REDACTED, altered_arguments

SENTENCES = {
    "hidden": "the receipt hides or shortens {found}, so a change there would not show; "
    "name a path with --input, and pass a secret in the environment",
    "ignored": "--ignore leaves out all of {found}; narrow the pattern to have it checked",
    "leftovers": "it did not write {found}, which lay among its outputs and may have been read; "
    "remove what is old, and run it again",
    "no-sources": "no source was recorded, so an edit to its code would not show; "
    "name the code with --source, or among the deps",
    "unobserved": "its Python imports, if any, were not all seen, so code may be missing from its "
    "sources; name it with --source, or run it again without -I, -E, -S or a new PYTHONPATH",
    "undeclared-files": "its command names {found}, which it does not record; "
    "declare each as an input or an output",
    "unrecorded-code": "it ran code that is not among its sources: {found}; "
    "name the code with --source, or among the deps",
    "unread-metrics": "its metrics leave out text, timings, ignored keys, and files with no figure "
    "in JSON, YAML or TOML: {found}",
}

_SHORTENED = re.compile(re.escape(OUTSIDE) + r"""([^,'"]*)""")


def omissions(receipt: Receipt) -> Iterator[Finding]:
    """Remarks, each with a list of names as `found`."""
    listed = {
        "hidden": hidden_inputs(receipt),
        "ignored": ignored_outs(receipt),
        "leftovers": leftovers_of(receipt),
        "undeclared-files": receipt.omitted.get("files"),
        "unrecorded-code": receipt.omitted.get("code"),
        "unread-metrics": receipt.omitted.get("metrics"),
    }
    for kind, names in listed.items():
        if names:
            yield Finding(kind, receipt.stage, kind, found=names)
    if receipt.from_harness_run and not receipt.inputs.sources:
        yield Finding("no-sources", receipt.stage, "sources", found=[])
    elif receipt.verdict == "pass" and receipt.inputs.declaration.get("imports") == "unchecked":
        yield Finding("unobserved", receipt.stage, "imports", found=[])


def hidden_inputs(receipt: Receipt) -> list[str]:
    """The settings that could differ between two runs whose receipts have the same inputs."""
    inputs = receipt.inputs
    hidden = list(altered_arguments(inputs.command, REDACTED))
    # Our own commands digest every path that they are given.
    if receipt.from_harness_run or receipt.from_dvc:
        hidden += [
            argument
            for argument in altered_arguments(inputs.command, OUTSIDE)
            if not inputs.artifacts.keys() >= {*_SHORTENED.findall(argument)}
        ]
    params = {key.rpartition(":")[2] for key in flatten(inputs.params)}
    config = flatten(inputs.config)
    hidden += [key for key in config if key not in params and REDACTED in str(config[key])]
    return list(dict.fromkeys(hidden))


def ignored_outs(receipt: Receipt) -> list[str]:
    declared = receipt.inputs.declaration
    outs = declared.get("outs", []) if declared.get("ignored") and receipt.verdict == "pass" else []
    return [out for out in outs if not any(is_within(name, [out]) for name in receipt.outputs)]


def leftovers_of(receipt: Receipt) -> list[str]:
    leftovers = receipt.results.get("leftovers")
    return list(map(str, leftovers)) if isinstance(leftovers, list) else []
