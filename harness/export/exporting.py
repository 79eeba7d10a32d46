"""From a scored adapter to an export with a score of its own."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, cast

from attrs import asdict, frozen

from harness.config import Runtime
from harness.evaluation.config import Evaluate
from harness.evaluation.metrics import Prediction, score_head
from harness.evaluation.reference import Reference
from harness.export.config import Export
from harness.export.folder import drafted
from harness.export.gguf import programs, writing
from harness.export.loaded import LoadedExport, load_export
from harness.export.merged import write_merged
from harness.export.peft import write_peft
from harness.export.readme import make_readme
from harness.export.scoring import classify_all, find_prompt_fault, make_questions, measure
from harness.export.source import Source, write_json
from harness.identity.artifacts import digest_bytes, identify_cached
from harness.identity.export import EXPORT_NOTE
from harness.identity.packages import package_version
from harness.models.loading import longest_row
from harness.receipts.results import Score
from harness.receipts.serving import ExportCheck
from harness.serving.model import ServedModel
from harness.serving.openai import OpenAIServer
from harness.serving.scoring import Question, answer_all, find_drops, find_flipped, too_far
from harness.serving.stops import stop_fault


@frozen
class Native:
    """What `evaluate` scored, and what it found."""

    examples: Sequence[Any]
    predictions: Sequence[Prediction]
    head: str
    score: Score
    reference: Reference
    settings: Evaluate


@frozen
class Exported:
    check: ExportCheck
    score: Score
    predictions: list[Prediction]
    questions: list[Question]
    failures: list[str]


@contextmanager
def written(source: Source, settings: Export, folder: Path) -> Iterator[Path]:
    """The files, in a draft beside `folder`. Whatever is refused is refused here."""
    source.require_exportable(settings.format)
    with drafted(folder) as draft:
        if settings.is_gguf:
            writing.write_gguf(source, draft, settings.quantize, merged=settings.format == "gguf")
        elif settings.format == "peft":
            write_peft(source, draft)
        else:
            write_merged(source, draft, _config_changes(source))
        (draft / "README.md").write_bytes(make_readme(source, settings).encode())
        _write_note(source, settings, draft)
        yield draft


def _write_note(source: Source, settings: Export, folder: Path) -> None:
    note: dict[str, Any] = {"version": 1, "format": settings.format, "quantize": settings.quantize}
    note["adapter"] = source.adapter.digest
    if source.labels:
        note |= {key: source.adapter.note.format[key] for key in ("suffix", "max_tokens")}
        note |= {"labels": source.labels, "config": _config_changes(source)}
    note["files"] = sorted(path.name for path in folder.iterdir())
    write_json(folder / EXPORT_NOTE, note)


def consumer_versions(settings: Export) -> dict[str, str]:
    if settings.is_gguf:
        return programs.versions(quantizes=bool(settings.quantize))
    names = ["transformers", *["peft"] * (settings.format == "peft")]
    return {name: package_version(name) for name in names}


def score_export(
    source: Source, settings: Export, folder: Path, native: Native, runtime: Runtime
) -> Exported:
    head, metrics = native.head, list(native.score.metrics or ())
    questions = [] if source.labels else make_questions(source, native.examples, native.predictions)
    limit = native.settings.max_new_tokens or source.adapter.note.format["max_tokens"]
    with _consumer(source, settings, folder, native, runtime, limit) as model:
        measured, weights_fault = measure(model, native.reference.rows)
        if source.labels:
            rows, same = classify_all(cast(LoadedExport, model), source, native.examples)
            fault = None if same else "its tokenizer gives some test rows other tokens"
        else:
            fault = find_prompt_fault(model, source, questions)
            if isinstance(model, OpenAIServer) and not fault:
                fault = stop_fault(model, native.reference, questions[0].prompt, [])
            rows = answer_all(model, questions, limit, metrics)
    score = score_head(rows, head, native.score.majority_label, metrics)
    drops = find_drops(native.score, score)
    check = ExportCheck(
        **asdict(settings) | asdict(measured),
        files={path.name: _digests(path) for path in sorted(folder.iterdir())},
        folder=digest_bytes(folder),
        consumer=consumer_versions(settings),
        flipped=find_flipped(rows, [row["predicted"][head] for row in native.predictions], head),
        drops=drops,
        max_new_tokens=limit if questions else None,
        notes=list(_notes(source, settings)),
    )
    failures = [*filter(None, [weights_fault, fault]), *too_far(drops, settings.max_drop)]
    return Exported(check, score, rows, questions, failures)


def _consumer(
    source: Source, settings: Export, folder: Path, native: Native, runtime: Runtime, limit: int
) -> AbstractContextManager[ServedModel]:
    if not settings.is_gguf:
        changes = _config_changes(source)
        return load_export(source, folder, changes, runtime.device, native.settings.batch)
    most = source.adapter.note.format["max_tokens"] + limit + 1
    context = min(most, longest_row(source.text_config))
    if settings.format == "gguf":
        return programs.serving(folder / writing.MODEL, None, context, runtime.threads)
    return programs.serving(
        folder / writing.BASE, folder / writing.ADAPTER, context, runtime.threads
    )


def _config_changes(source: Source) -> dict[str, Any]:
    if not source.labels:
        return {}
    tokenizer = source.format.tokenizer
    # transformers reads the last token that is not padding, and a row may end in a special one.
    ending = tokenizer.encode("a") + tokenizer.encode(
        source.adapter.note.format["suffix"], add_special_tokens=False
    )
    special = [tokenizer.pad_token_id, *sorted(tokenizer.added_tokens_decoder)]
    return {
        "id2label": {str(index): name for index, name in enumerate(source.labels)},
        "label2id": {name: index for index, name in enumerate(source.labels)},
        "pad_token_id": next((one for one in special if one not in (None, ending[-1])), None),
    }


def _digests(path: Path) -> dict[str, str]:
    return {kind: x for kind, x in identify_cached(path).items() if kind in ("sha256", "weights")}


def _notes(source: Source, settings: Export) -> Iterator[str]:
    if source.labels and len(source.head(settings.format)) == 1:
        yield "transformers' classifier has no bias, so the head's is left out of it and its score"
    if source.template != source.format.chat_template:
        yield "its chat template prints the fixed date that training saw, and not today's"
    if settings.is_gguf and source.auto_class != "AutoModelForCausalLM":
        yield "it is the text model alone, without the vision tower"
