"""Write a bundle. It is drafted beside its place, verified as a stranger would, and moved in."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from attrs import evolve, frozen

from harness.errors import CannotTell, UsageError
from harness.identity.export import exported_files
from harness.identity.files import write_atomically
from harness.project.dvc_yaml import Project
from harness.publish import layout
from harness.publish.bom import write_bom
from harness.publish.card import write_card
from harness.publish.chain import Checked, check_chain
from harness.publish.evidence import Evidence
from harness.publish.layout import BOM, CARD, MANIFEST, REPORT, Recorded
from harness.publish.listing import list_bundle
from harness.publish.manifest import Manifest
from harness.publish.places import move_into_place, require_place_for_bundle
from harness.publish.privacy import require_nothing_private, users_text
from harness.publish.projects import open_score
from harness.publish.signature import load_signer
from harness.publish.verifying import verify_bundle
from harness.receipts.codec import encode

Render = Callable[[Checked], str]


@frozen(kw_only=True)
class Options:
    key: Path | None = None
    card: Path | None = None
    predictions: bool = True
    allow_missing: bool = False
    allow_stale: bool = False


@frozen
class Bundled:
    checked: Checked
    """Nothing was written unless its exit code is 0."""
    files: list[str]
    text: dict[str, list[str]]


def write_bundle(
    project: Project, target: str | None, folder: Path, options: Options, render: Render
) -> Bundled:
    folder = folder.resolve()
    require_place_for_bundle(project, folder)
    sign = load_signer(options.key) if options.key else None
    with open_score(project, target) as scored:
        if not scored.seen.current:
            raise UsageError("only a current score is bundled: check out the commit that has it")
        checked = scored.check(allow_missing=options.allow_missing, allow_stale=options.allow_stale)
        if checked.exit_code or not checked.evidence:
            return Bundled(checked, [], {})
        sources = _locate(checked.evidence, Path(target or "."), options)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as beside:
            draft = Path(beside, "bundle")  # a signature holds the folder's name
            evidence = _draft(draft, checked.evidence, sources, options, render)
            require_nothing_private(evidence, list_bundle(draft).files, project.root)
            if sign:
                sign(draft)
            written = verify_bundle(draft)
            written.findings += checked.findings
            if written.exit_code:
                return Bundled(written, [], {})
            text = users_text(evidence, draft, predictions=options.predictions)
            return Bundled(written, move_into_place(draft, folder), text)


def _locate(evidence: Evidence, target: Path, options: Options) -> dict[str, tuple[Path, Recorded]]:
    score, model = evidence.score, layout.model_files(evidence)
    if score.server_check or not (model and evidence.training):
        raise UsageError(
            f"{score.stage} is not the score of a pipeline's adapter or of an export, "
            "and only those have a whole chain to bundle"
        )
    if score.export_check and not exported_files(target):
        raise UsageError("to bundle an export, name its folder")
    if score.export_check and any("/" in file.name for file in model.values()):
        raise UsageError(f"the receipt of {score.stage} names a file outside the export's folder")
    found = {}
    for name, file in layout.recorded_files(evidence, predictions=options.predictions).items():
        is_exported = score.export_check and name in model
        path = (
            target / file.name
            if is_exported
            else evidence.find(file.receipt, file.name, file.sha256)
        )
        if path is None:
            raise CannotTell(f"{file.name} is absent: run `dvc pull`")
        found[name] = path, file
    return found


def _draft(
    draft: Path,
    evidence: Evidence,
    sources: Mapping[str, tuple[Path, Recorded]],
    options: Options,
    render: Render,
) -> Evidence:
    for name, (path, _) in sources.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, draft / name)
    digests = {name: file.sha256 for name, (_, file) in sources.items()}
    # From here on only the draft is read, so the report cannot show what was left out of it.
    held = {digest: draft / name for name, digest in digests.items()}
    evidence = evolve(evidence, find=lambda _, __, sha256: held.get(sha256))
    checked = check_chain(evidence, Checked(is_bundle=True))
    written = {layout.receipt_file(receipt): encode(receipt) for receipt in evidence.ordered}
    written |= {CARD: write_card(evidence, options.card), BOM: write_bom(evidence)}
    written[REPORT] = render(checked).encode()
    digests |= {name: hashlib.sha256(content).hexdigest() for name, content in written.items()}
    manifest = Manifest(evidence.score.id, options.predictions, dict(evidence.commits), digests)
    for name, content in (written | {MANIFEST: manifest.encode()}).items():
        write_atomically(draft / name, content, durable=False)
    return evidence
