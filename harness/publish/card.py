"""The model card: written through `huggingface_hub`, and checked without it."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from harness.config import GENERIC
from harness.errors import UsageError, one_line, printable
from harness.identity.files import read_limited
from harness.project.params import parse_mapping
from harness.publish.comparing import misstated
from harness.publish.evidence import Evidence
from harness.publish.figures import Figure, figures_of, hub_base, model_name, task_of
from harness.publish.layout import BOM, CARD, MODEL_README, REPORT, model_files
from harness.publish.markdown import inert, markdown_table
from harness.receipts.base_format import TRAINED_ON, name_base_format
from harness.receipts.findings import Finding
from harness.receipts.results import NONE_ALONE

_FRONT_MATTER = re.compile(r"---\n(.*?)^---\n", re.DOTALL | re.MULTILINE)
_TITLE = re.compile(r"# [^\n]*")
# Nothing but these two lines comes before the scores, so nothing can hide them.
_OPENING = re.compile(rf"\n{_TITLE.pattern}\n\nThis is [^\n]*\n")
_ANY_SCORES = re.compile(r"^ *#+ *scores[ #]*$", re.IGNORECASE | re.MULTILINE)
_COLUMNS = ("Split", "Head", "Figure", "Value", "95% interval", "Without the delta", "Rows")
_LIBRARIES = {"merged": "transformers", "gguf": "gguf", "gguf-lora": "gguf"}
_NO_README = "\nIt is a PEFT adapter. `harness predict --adapter . --base BASE` runs it.\n"
_CHECKING = f"""
## Check it

This folder holds the receipts of the run. With harness installed, these commands check every file
and show what lies behind the scores. Get the public key from its owner, and not from this folder.
Without a key, they show only that the folder agrees with itself, and not who made it.

```sh
harness verify . --public-key KEY.pub
harness audit .
```

`{REPORT}` has the same evidence as a page, and `{BOM}` as a CycloneDX bill of materials.
"""


def write_card(evidence: Evidence, own: Path | None) -> bytes:
    """`own` is the user's Markdown, with any metadata such as a licence in its front matter."""
    from huggingface_hub import ModelCard, ModelCardData
    from huggingface_hub.repocard_data import model_index_to_eval_results

    claims, (metadata, text) = _claims(evidence), _read_own(own)
    if taken := sorted(metadata.keys() & {*claims, "model_name", "eval_results"}):
        raise UsageError(f"{own} sets {taken[0]}, which comes from the receipts: remove it")
    name, results = model_index_to_eval_results(claims.pop("model-index"))
    form = evidence.score.export_check.format if evidence.score.export_check else "peft"
    usual: dict[str, Any] = {
        "library_name": _LIBRARIES.get(form, "peft"),
        "pipeline_tag": task_of(evidence),
    }
    try:
        data = ModelCardData(model_name=name, eval_results=results, **usual | metadata | claims)
    except (TypeError, ValueError) as error:
        raise UsageError(f"the metadata of {own} does not fit a card: {one_line(error)}") from error
    title = found[0] if (found := _TITLE.match(text := text.strip())) else f"# {inert(name)}"
    body = [title, "\n\n", _summary(evidence), "\n", _scores(evidence)]
    body += [f"\n## About\n\n{about}\n"] if (about := text.removeprefix(title).strip()) else []
    body += ["\n## Use it\n", _loading(evidence), _CHECKING]
    return str(ModelCard(f"---\n{data.to_yaml()}\n---\n\n{''.join(body)}")).encode()


def check_card(evidence: Evidence, content: bytes) -> Iterator[Finding]:
    text, claims = content.decode(errors="replace"), _claims(evidence)
    metadata, body = _split(text, CARD)
    stated = {key: metadata.get(key) for key in claims}
    yield from misstated("card", claims, stated)
    opening = _OPENING.match(body)
    is_true = opening and body.startswith(f"{_scores(evidence)}\n## ", opening.end())
    if not is_true or len(_ANY_SCORES.findall(body)) > 1:
        yield Finding("card", "", "the table of scores", details={"whole": True})


def _claims(evidence: Evidence) -> dict[str, Any]:
    results = [
        {
            "task": {"type": task_of(evidence)},
            "dataset": {"name": f"{split} rows", "type": "custom", "split": split}
            | {"revision": f"sha256:{rows}"},
            "metrics": [_metric(figure) for figure in figures],
        }
        for (split, rows), figures in groupby(
            figures_of(evidence.score), lambda figure: (figure.split, figure.rows)
        )
    ]
    claims: dict[str, Any] = {"model-index": [{"name": model_name(evidence), "results": results}]}
    # The hub refuses a `base_model` that is not one of its models.
    return claims | ({"base_model": base[0]} if (base := hub_base(evidence)) else {})


def _metric(figure: Figure) -> dict[str, Any]:
    kind, name = figure.title.replace(" ", "_"), f"{figure.head}: {figure.title}"
    return {"type": printable(kind), "value": figure.value, "name": printable(name)}


def _scores(evidence: Evidence) -> str:
    """`verify` compares this text, so any change to it needs a new version of the format."""
    rows = [
        (
            *(one.split, one.head, one.title, str(one.value)),
            " to ".join(map(str, one.interval or ())),
            "" if one.without_delta is None else str(one.without_delta),
            str(one.count),
        )
        for one in figures_of(evidence.score)
    ]
    return "\n## Scores\n\n" + "\n".join(markdown_table(_COLUMNS, rows))


def _summary(evidence: Evidence) -> str:
    native, check = evidence.native.scoring, evidence.score.export_check
    base = f"the base whose weights have the digest {native.base.get('weights')}"
    if named := hub_base(evidence):
        base = f"{inert(named[0])}, at revision {inert(named[1])}"
    held = name_base_format(native.base, native.install.get(TRAINED_ON))
    text = f"This is a LoRA adapter for {base}. It was scored unmerged, on "
    text += f"{held or 'the BF16 base'}."
    if check:
        form = inert(" ".join(filter(None, (check.format, check.quantize))))
        text = f"This is the {form} export of a LoRA adapter for {base}. "
        text += "The scores are those of these files, and not the adapter's."
        text += f" They are for {held}." if held else ""
    return text + f" Note that {NONE_ALONE}." * (native.family == GENERIC)


def _loading(evidence: Evidence) -> str:
    """The model's own README has the lines that load it, after its title."""
    recorded = model_files(evidence).get(MODEL_README)
    path = recorded and evidence.find(recorded.receipt, recorded.name, recorded.sha256)
    if not path:
        return _NO_README
    # That of an export goes on to speak of its project, which the reader has not got.
    return read_limited(path).decode().split("\n", 3 if evidence.score.export_check else 1)[-1]


def _read_own(path: Path | None) -> tuple[dict[str, Any], str]:
    if path is None:
        return {}, ""
    try:
        text = "\n".join(read_limited(path).decode("utf-8-sig").splitlines())
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8: save it as that") from error
    metadata, body = _split(f"{text.lstrip()}\n", path.name)
    if _ANY_SCORES.search(body):
        raise UsageError(f"{path} has a section named Scores, which harness writes: rename it")
    return {str(key): value for key, value in metadata.items()}, body


def _split(text: str, name: str) -> tuple[dict[str, Any], str]:
    if not (found := _FRONT_MATTER.match(text)):
        return {}, text
    return parse_mapping(found[1].encode(), f"the metadata of {name}"), text[found.end() :]
