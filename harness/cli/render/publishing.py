"""The wording of a bundle's verdict, of a policy's rules, and of what a verdict is worth."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from harness.cli.render.text import count, describe_failure, shown, some
from harness.receipts.findings import Finding
from harness.receipts.results import NONE_ALONE

if TYPE_CHECKING:
    from harness.publish.chain import Checked
    from harness.publish.evidence import Evidence

IN_A_BUNDLE = (
    "That was so when this bundle was written. A page cannot vouch for itself or for the files "
    "beside it: run `harness verify` on the folder, with its owner's public key."
)
IN_THE_TREE = (
    "The files, code and params were checked against the receipts, the receipts against each "
    "other, and the scores against the predictions."
)
IN_HISTORY = (
    "This is not a current run, so no file of the working tree was held to it. The receipts were "
    "checked against each other, and the scores against the predictions."
)
_RULES = {
    "beyond": "the score is {found}, and the bound is {expected}",
    "generic": f"{{expected}} is a rule about kernel gates, and {NONE_ALONE}",
    "no-evidence": "the evidence could not be read",
    "no-commit": "the base was taken from {found}, which is no commit, so name its digest",
    "no-sources": "not all the code of {found} is on record",
    "no-such-figure": "there is no such figure among {found}",
    "no-training": "no receipt made the adapter, so none shows that it passed {expected}",
    "not-counted": "no receipt counts the test rows that are among this adapter's {found} rows",
    "not-from-the-hub": "the base was not taken from the hub, so name its `weights` digest",
    "not-passed": "no gate named {expected} passed for {found}",
    "not-recomputed": "the receipt says {found}, which cannot be worked out again here; "
    "`allow_recorded_scores: true` takes its word",
    "other": "it is {found}, and not {expected}",
    "other-key": "none of these keys signed it: {expected}",
    "shared": "test rows that are also among the {expected} rows: {found}",
    "uncommitted": "no commit is named for the code of {found}",
    "unrecorded": "the receipt does not record it",
    "unsigned": "it is not signed",
}


def describe_rule(finding: Finding) -> str:
    expected, found = (
        some(side, 12) if isinstance(side, list) else str(side)
        for side in (finding.expected, finding.found)
    )
    why = _RULES[finding.details["why"]].format(expected=expected, found=found)
    return f"{finding.name}: {why}"


def describe_signature(checked: "Checked") -> str:
    if checked.is_authentic:
        return f"authentic: signed by {_names(checked.signed_by)}"
    if not checked.has_signature:
        return "unsigned: anyone could have written this bundle, so nothing shows who did"
    if checked.signed_by:
        return f"signed by {_names(checked.signed_by)}, which does not make up for the findings"
    return "no key vouches for it: its signature counts only with its owner's --public-key"


def _names(keys: Iterable[Path]) -> str:
    return ", ".join(dict.fromkeys(map(str, keys)))


def code_claim(evidence: "Evidence", is_bundle: bool) -> str:
    with_code, loose = evidence.with_code, dict.fromkeys(evidence.uncommitted)
    if loose or not with_code:
        return f"no commit is named for the code of {some(loose or [evidence.score.stage], 10)}"
    commits = dict.fromkeys(evidence.commits[receipt.id][:12] for receipt in with_code)
    word = ": that is the word of whoever made or signed the bundle, which cannot show it"
    return f"committed in {some(commits)}{word * is_bundle}"


def describe_bundle(checked: "Checked") -> str:
    if checked.exit_code or not checked.evidence:
        return describe_failure(checked.exit_code, len(checked.findings))
    score, receipts = checked.evidence.score, count(len(checked.evidence.receipts), "receipt")
    return f"verified the bundle of {score.stage} {shown(score.id)}, with {receipts}"
