"""Does a bundle hold? Every byte is read, and nothing outside the folder is."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from attrs import evolve

from harness.errors import UsageError
from harness.identity.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from harness.identity.artifacts import identify_tensors
from harness.identity.files import digest_file, on_all_cores, read_limited
from harness.publish import layout
from harness.publish.bom import check_bom
from harness.publish.card import check_card
from harness.publish.chain import Checked, check_chain
from harness.publish.evidence import Evidence, chain_of
from harness.publish.figures import figures_of
from harness.publish.layout import BOM, CARD, MANIFEST, REPORT, SIGNATURE
from harness.publish.listing import is_bundle, list_bundle
from harness.publish.manifest import Manifest, ManifestChanged, read_manifest
from harness.publish.signature import covers, is_signed_by, load_verifiers
from harness.receipts.findings import Finding, differences
from harness.review.reading import decode_or_find
from harness.review.report import Report

_MOST_FIGURES = 10


def verify_bundle(folder: Path, keys: Sequence[Path] = ()) -> Checked:
    """Whether a key has to be among the signers is for the caller to say."""
    if not is_bundle(folder):
        raise UsageError(f"{folder} is not a bundle: it has no {MANIFEST}")
    verifiers, listing = load_verifiers(keys), list_bundle(folder)
    checked = Checked(is_bundle=True, has_signature=SIGNATURE in listing.files)
    checked.findings += [Finding("link", "", name) for name in listing.others]
    manifest = _read_manifest(listing.files, checked)
    if manifest is None:
        return checked
    listed = {name: path for name, path in listing.files.items() if name in manifest.files}
    found = on_all_cores(digest_file, listed)
    checked.findings += _check_files(manifest, listing.files, found, listing.others)
    # A file that has changed is not read, or it would only give the same finding in other words.
    if checked.findings:
        return checked
    if checked.has_signature:
        _check_signature(folder, manifest, verifiers, checked)
    if evidence := _read_evidence(manifest, listed, checked):
        check_chain(evidence, checked)
        checked.findings += _check_contents(manifest, evidence)
        for name, check in ((CARD, check_card), (BOM, check_bom)):
            checked.findings += _check_figures(evidence, listed, name, check)
        if not evidence.score.export_check:
            checked.findings += _check_adapter(folder, listed, evidence)
        _require_whole(checked)
    return checked


def require_signer(checked: Checked, key: Path) -> None:
    if not checked.has_signature:
        checked.findings.append(Finding("signature", "", str(key), details={"absent": True}))
    elif checked.evidence and key not in checked.signed_by:
        checked.findings.append(Finding("signature", "", str(key)))


def _read_manifest(files: Mapping[str, Path], report: Report) -> Manifest | None:
    if MANIFEST not in files:
        report.findings.append(Finding("file", "", MANIFEST, details={"removed": True}))
        return None
    try:
        return read_manifest(files[MANIFEST])
    except ManifestChanged as error:
        report.findings.append(Finding("manifest", "", MANIFEST, found=str(error)))
        return None


def _check_files(
    manifest: Manifest, files: Mapping[str, Path], found: Mapping[str, str], links: Sequence[str]
) -> Iterator[Finding]:
    for name in sorted(files.keys() - {MANIFEST, SIGNATURE, *manifest.files}):
        yield Finding("file", "", name, details={"added": True})
    for finding in differences("file", "", manifest.files, found):
        if finding.name not in links:
            yield evolve(finding, details={} if finding.found else {"removed": True})


def _check_signature(
    folder: Path, manifest: Manifest, verifiers: Mapping[Path, Any], checked: Checked
) -> None:
    files = manifest.files | {MANIFEST: digest_file(folder / MANIFEST)}
    if covers(folder / SIGNATURE, files):
        checked.signed_by += [key for key in verifiers if is_signed_by(verifiers[key], folder)]
    else:
        checked.findings.append(Finding("signature", "", SIGNATURE, details={"other": True}))


def _read_evidence(manifest: Manifest, files: Mapping[str, Path], to: Report) -> Evidence | None:
    receipts = {}
    for name in sorted(name for name in files if name.startswith(f"{layout.RECEIPTS}/")):
        read = decode_or_find(read_limited(files[name]), name)
        if isinstance(read, Finding):
            to.findings.append(read)
        else:
            receipts[read.id] = read
    if (score := receipts.get(manifest.score)) is None:
        to.findings.append(Finding("incomplete", "", "the receipt of its score"))
        return None
    by_digest = {manifest.files[name]: path for name, path in files.items()}
    chain = chain_of(score, receipts.get)
    return Evidence(score, chain, lambda _, __, sha256: by_digest.get(sha256), manifest.commits)


def _check_contents(manifest: Manifest, evidence: Evidence) -> Iterator[Finding]:
    """Anyone can write a manifest, so the receipts decide which files belong here."""
    recorded = layout.recorded_files(evidence, predictions=manifest.predictions)
    expected = {name: file.sha256 for name, file in recorded.items()}
    for name in (CARD, BOM, REPORT, *map(layout.receipt_file, evidence.ordered)):
        expected.setdefault(name, manifest.files.get(name, "a file"))
    yield from differences("contents", "", expected, manifest.files)
    for part, is_there in (
        ("a score", figures_of(evidence.score)),
        ("the model that was scored", layout.model_files(evidence)),
        ("the receipt of the training", evidence.training),
    ):
        if not is_there:
            yield Finding("incomplete", "", part)


def _check_figures(
    evidence: Evidence,
    files: Mapping[str, Path],
    name: str,
    check: Callable[[Evidence, bytes], Iterator[Finding]],
) -> list[Finding]:
    try:
        found = list(check(evidence, read_limited(files[name]))) if name in files else []
    except UsageError as error:
        return [Finding("unreadable", "", name, found=str(error))]
    return found[:_MOST_FIGURES]


def _check_adapter(folder: Path, files: Mapping[str, Path], evidence: Evidence) -> list[Finding]:
    """These digests were taken of the whole folder, so they also miss a file that was left out."""
    score, found = evidence.score, {}
    if files.keys() >= {ADAPTER_CONFIG, ADAPTER_WEIGHTS}:
        found = identify_tensors(folder / ADAPTER_WEIGHTS)
    recorded = score.inputs.artifacts.get(layout.scored_weights(score) or "", {})
    expected = {"adapter": score.scoring.adapter}
    expected |= {kind: one for kind, one in recorded.items() if kind in ("note", "tokenizer")}
    return list(differences("digest", score.stage, expected, {x: found.get(x) for x in expected}))


def _require_whole(checked: Checked) -> None:
    """What a project may lack or fetch later, a bundle has to hold."""
    checked.findings[:] = [
        Finding("incomplete", one.stage, f"the receipt {one.expected!s:.8} of {one.name}")
        if one.kind == "lost-receipt"
        else one
        for one in checked.findings
    ]
    checked.findings += [remark for remark in checked.remarks if remark.kind == "ungated"]
    checked.remarks[:] = [remark for remark in checked.remarks if remark.kind != "ungated"]
