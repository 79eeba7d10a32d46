"""The CycloneDX ML-BOM. It has no time or serial number, so it follows from the receipts alone."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from harness.errors import HarnessError
from harness.identity.strict_json import load_object
from harness.publish.comparing import misstated
from harness.publish.evidence import Evidence
from harness.publish.figures import Figure, figures_of, hub_base, model_name, task_of
from harness.publish.layout import BOM, model_files
from harness.publish.manifest import encode_json
from harness.receipts.findings import Finding
from harness.review.scores import section

Component = dict[str, Any]
_ON_PYPI = {"fla": "flash-linear-attention"}


def write_bom(evidence: Evidence) -> bytes:
    from cyclonedx.schema import SchemaVersion
    from cyclonedx.validation.json import JsonStrictValidator

    content = encode_json(_bom(evidence))
    if error := JsonStrictValidator(SchemaVersion.V1_7).validate_str(content.decode()):
        raise HarnessError(f"the receipts give no valid BOM: {error!s:.300}")
    return content


def check_bom(evidence: Evidence, content: bytes) -> Iterator[Finding]:
    yield from misstated("bom", _bom(evidence), load_object(content, BOM))


def _bom(evidence: Evidence) -> dict[str, Any]:
    """`verify` compares all of it, so any change here needs a new version of the format."""
    data = _by_ref(_datasets(evidence))
    parts = {"base": _base(evidence), **data, **_by_ref(_packages(evidence))}
    figures = [_metric(figure) for figure in figures_of(evidence.score)]
    model = {
        "bom-ref": "model",
        "type": "machine-learning-model",
        "name": model_name(evidence),
        "properties": _properties(
            adapter=evidence.native.scoring.adapter, receipt=evidence.score.id
        ),
        "components": [
            {"type": "file", "name": name, "hashes": _hashes(file.sha256)}
            for name, file in sorted(model_files(evidence).items())
        ],
        "modelCard": {
            "modelParameters": {
                "approach": {"type": "supervised"},
                "task": task_of(evidence),
                "datasets": [{"ref": ref} for ref in data],
            },
            "quantitativeAnalysis": {"performanceMetrics": figures},
        },
    }
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.7",
        "version": 1,
        "metadata": {"component": model},
        "components": list(parts.values()),
        "dependencies": [{"ref": "model", "dependsOn": list(parts)}],
    }


def _base(evidence: Evidence) -> Component:
    component: Component = {
        "bom-ref": "base",
        "type": "machine-learning-model",
        "name": str(section(evidence.native.inputs.config, "model").get("base")),
        # These are digests of tensors and of sets of files, and `hashes` is for a file's bytes.
        "properties": _properties(**evidence.native.scoring.base),
    }
    if named := hub_base(evidence):
        component |= {"version": named[1], "purl": f"pkg:huggingface/{quote(named[0])}@{named[1]}"}
    return component


def _datasets(evidence: Evidence) -> Iterator[Component]:
    """The rows that trained, and those that were scored."""
    runs = {"train": evidence.training, "validation": evidence.native, "test": evidence.native}
    for name, run in runs.items():
        for receipt in evidence.upstream(run) if run else ():
            if split := section(section(receipt.results, "splits"), name):
                yield {
                    "bom-ref": f"data:{name}",
                    "type": "data",
                    "name": f"{name} rows",
                    "data": [{"type": "dataset", "name": name}],
                    "properties": _properties(rows=split.get("rows"), digest=split.get("digest")),
                }


def _packages(evidence: Evidence) -> Iterator[Component]:
    for receipt in evidence.ordered:
        packages = section(receipt.inputs.runtime, "packages")
        for name in sorted(packages):
            found, project = section(packages, name), _ON_PYPI.get(name, name)
            version, digest = str(found.get("version")), found.get("sha256")
            component = {
                "bom-ref": f"package:{project}@{version}:{digest!s:.12}",
                "type": "library",
                "name": project,
                "version": version,
                "properties": _properties(files=digest),
            }
            # On PyPI, the name `harness` is not ours.
            purl = f"pkg:pypi/{quote(project)}@{quote(version)}"
            yield component | ({} if name == "harness" else {"purl": purl})


def _metric(figure: Figure) -> dict[str, Any]:
    metric: dict[str, Any] = {"type": figure.title, "value": str(figure.value)}
    if figure.interval:
        low, high = map(str, figure.interval)
        metric["confidenceInterval"] = {"lowerBound": low, "upperBound": high}
    return metric | {"slice": f"{figure.split}: {figure.head}"}


def _by_ref(components: Iterator[Component]) -> dict[str, Component]:
    return dict(sorted({component["bom-ref"]: component for component in components}.items()))


def _hashes(sha256: str) -> list[dict[str, str]]:
    return [{"alg": "SHA-256", "content": sha256}] if re.fullmatch("[0-9a-f]{64}", sha256) else []


def _properties(**values: Any) -> list[dict[str, str]]:
    return [{"name": f"harness:{key}", "value": str(values[key])} for key in sorted(values)]
