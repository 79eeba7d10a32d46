"""Score completions: the surprise of their tokens, and what greedy decoding gives."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from attrs import define, evolve, frozen
from torch import Tensor
from tqdm import tqdm

from harness.adapters.folder import AdapterFolder
from harness.config import Data
from harness.data.batches import collate
from harness.data.rows import COMPLETION, PLACES_AT_ONCE, Row, require_rows_fit
from harness.data.tokens import TEMPLATE_FILE, find_template, load_tokenizer
from harness.errors import HarnessError, UsageError
from harness.evaluation.decoding import GoesOn, decode
from harness.evaluation.loading import is_language_model, require_same_format
from harness.evaluation.metrics import CUT, DECIMALS, Prediction
from harness.evaluation.reference import SCALES, Reference, ReferenceRow
from harness.evaluation.reference_rows import (
    FIRST_PLACES,
    ROWS,
    Spelling,
    choose_places,
    describe_prompt,
)
from harness.evaluation.scorers.interface import NO_LIMIT, Adapted, Job, Predicted, Scorer
from harness.evaluation.text_metrics import load_metrics, with_metrics
from harness.identity.adapter import Note
from harness.identity.canonical import digest_value
from harness.identity.weights import digest_tensors
from harness.models.heads import ModelWithHead, NextToken
from harness.models.loading import longest_row, read_text_config
from harness.tasks.generate import Generate, GenerateFormat, noted_data, noted_format, wrote_note


@define
class _Wanted:
    """A reference, and how much longer to decode once the text can no longer become it."""

    format: GenerateFormat
    tokens: list[int]
    text: str
    spare: int

    def goes_on(self, written: list[int]) -> bool:
        if written == self.tokens[: len(written)]:
            return True
        # Other tokens may still spell the same text, and one may end inside a character.
        text = self.format.decode(written).rstrip("\N{REPLACEMENT CHARACTER}").strip()
        # The same text takes at most a token a byte; past that, it is only adding white space.
        if len(written) <= len(self.text.encode()) + 2 and self.text.startswith(text):
            return True
        self.spare -= 1
        return self.spare >= 0


@frozen
class Completion(Scorer):
    format: GenerateFormat
    max_new_tokens: int
    """Unless the settings give a number."""
    name, uses_output_layer = "completion", True

    @torch.no_grad()
    def predict(self, adapted: Adapted, examples: Sequence[Any], *, baseline: bool) -> Predicted:
        """Perplexity comes from one pass over the reference, whatever is decoded."""
        encoded = self.format.encode(examples)
        parts = [[row] for row in encoded.rows]
        cut = sorted(encoded.unfinished)
        if not self.format.has_prompts:  # a long text is scored whole, in the rows of training
            for index in cut:
                parts[index] = list(self.format.encode_for_training([examples[index]]).rows)
        _require_fit(adapted, [row for own in parts for row in own])
        if not adapted.installed.note.format:  # so no pipeline has gated this base
            _require_plain_logits(adapted, encoded.rows[0])
        rows: list[dict[str, Any]] = [
            {"id": example.id, "label": {COMPLETION: None}, "predicted": {COMPLETION: None}}
            | {"tokens": sum(len(row.places) for row in own)}
            for example, own in zip(examples, parts, strict=True)
        ]
        digest = digest_tensors({COMPLETION: _add_surprises(adapted, rows, parts, "nll")})
        if baseline:
            with adapted.installed.without_delta():
                _add_surprises(adapted, rows, parts, "base_nll")
        if not self.format.has_prompts:
            return Predicted([*rows], digest)
        whole = evolve(self.format, max_tokens=NO_LIMIT).encode([examples[i] for i in cut]).rows
        labelled = dict(enumerate(encoded.rows)) | dict(zip(cut, whole, strict=True))
        answers = [list(row.tokens[row.start :]) for row in labelled.values()]
        decoded = self._with_texts(adapted, rows, examples, answers, baseline=baseline)
        return Predicted(decoded, digest, encoded.truncated)

    def infer(self, adapted: Adapted, examples: Sequence[Any], note: Note) -> Predicted:
        prompts = self.format.encode_prompts(examples, note)
        written = self._decode(adapted, prompts.rows)
        rows: list[Prediction] = [
            {"id": example.id, "predicted": {COMPLETION: text}, "cut_off": is_cut}
            for example, (text, is_cut) in zip(examples, map(self._text, written), strict=True)
        ]
        return Predicted(rows, digest_value(written), prompts.truncated)

    @torch.no_grad()
    def reference(
        self, adapted: Adapted, examples: Sequence[Any], predictions: Sequence[Prediction]
    ) -> Reference:
        gaps = [abs(row["base_nll"] - row["nll"]) / row["tokens"] for row in predictions]
        chosen = sorted(sorted(range(len(gaps)), key=lambda index: -gaps[index])[:ROWS])
        rows, spell = [], Spelling(self.format.tokenizer)
        for example in (examples[index] for index in chosen):
            (row,) = self.format.encode([example]).rows
            contexts = range(row.start, len(row.tokens))[:FIRST_PLACES]
            read = partial(_logprobs_after, adapted, row.tokens[: contexts[-1]])
            places = choose_places(adapted.installed, read, contexts, spell)
            prompt = describe_prompt(self.format, example)
            rows.append(ReferenceRow(example.id, list(row.tokens), places, prompt))
        return Reference(rows, sorted(self.format.stop_tokens()), list(SCALES))

    def describe_format(self, note: Note) -> dict[str, Any]:
        return note.format or self.format.describe()

    def _with_texts(
        self,
        adapted: Adapted,
        rows: list[dict[str, Any]],
        examples: Sequence[Any],
        answers: list[list[int]],
        *,
        baseline: bool,
    ) -> list[Prediction]:
        """`answers` are the tokens of the references, each with its stop."""
        settings = adapted.settings
        prompts = self.format.encode_prompts(examples, adapted.installed.note).rows
        labels = [self.format.decode(tokens[:-1]).strip() for tokens in answers]

        def fill(column: str, flag: str, spare: int | None) -> None:
            goes_on = None if spare is None else self._until_wrong(answers, labels, spare)
            written = self._decode(adapted, prompts, goes_on)
            for row, label, tokens in zip(rows, labels, written, strict=True):
                text, row[flag] = self._text(tokens)
                # A text that was cut off never counts, whatever it reads as.
                row[column] = {COMPLETION: text + CUT * (row[flag] and text == label)}
                row["label"] = {COMPLETION: label}

        fill("predicted", "cut_off", settings.extra_tokens)
        if baseline:
            with adapted.installed.without_delta():
                fill("base", "base_cut_off", None if settings.needs_whole_texts else 0)
        metrics = load_metrics(settings.metrics)
        return with_metrics(metrics, rows, COMPLETION, base=baseline) if metrics else [*rows]

    def _until_wrong(self, answers: list[list[int]], labels: list[str], spare: int) -> GoesOn:
        wanted = [_Wanted(self.format, *pair, spare) for pair in zip(answers, labels, strict=True)]
        return lambda index, written: wanted[index].goes_on(written)

    def _decode(
        self, adapted: Adapted, prompts: Sequence[Row], goes_on: GoesOn | None = None
    ) -> list[list[int]]:
        _require_fit(adapted, prompts)
        return decode(
            adapted,
            [row.tokens for row in prompts],
            stops=self.format.stop_tokens(),
            max_new_tokens=adapted.settings.max_new_tokens or self.max_new_tokens,
            goes_on=goes_on,
        )

    def _text(self, tokens: Sequence[int]) -> tuple[str, bool]:
        """With whether it was cut off."""
        if tokens[-1] in self.format.stop_tokens():
            return self.format.decode(tokens[:-1]).strip(), False
        return self.format.decode(tokens).strip() + CUT, True


def choose_scorer(job: Job, adapter: AdapterFolder) -> Scorer:
    if job.chat is False and job.chat_template:
        raise UsageError("give either --no-chat or --chat-template")
    if job.format or wrote_note(adapter.note):
        form = cast(GenerateFormat, job.format) or _own_format(job, adapter.note)
        limit = form.max_tokens
    else:
        form, limit = _others_format(job, adapter), Data().max_tokens
    if job.settings.metrics and not form.has_prompts:
        raise UsageError("plain text has a perplexity alone, and no answers for a metric")
    heads: Mapping[str, Sequence[str]] = {COMPLETION: ()}
    return Completion(heads, format=form, tokenizer_place=job.tokenizer, max_new_tokens=limit)


def _own_format(job: Job, note: Note) -> GenerateFormat:
    tokenizer, template = load_tokenizer(job.tokenizer, remote_code=job.remote_code), None
    if job.chat or job.chat_template or (job.chat is None and note.format.get("chat_template")):
        template = _template(job, tokenizer)
    form = noted_format(note, tokenizer, template)
    require_same_format(note.format, form)
    return form


def _others_format(job: Job, adapter: AdapterFolder) -> GenerateFormat:
    """A row is cut only where the base could not take it."""
    if not is_language_model(adapter.config):
        raise UsageError(
            "only an adapter with the task_type CAUSAL_LM generates, and this one has "
            f"{adapter.config.get('task_type')}"
        )
    tokenizer, data = load_tokenizer(job.tokenizer), job.data or noted_data(adapter.note)
    longest = longest_row(read_text_config(job.base, remote_code=False, generic=job.generic))
    if data.shape == "text":
        return Generate().make_format(evolve(data, max_tokens=longest), tokenizer, None)
    has_one = job.chat_template or tokenizer.chat_template or (job.adapter / TEMPLATE_FILE).exists()
    is_chat = has_one if job.chat is None else job.chat
    return GenerateFormat(tokenizer, longest, _template(job, tokenizer) if is_chat else None, data)


def _template(job: Job, tokenizer: Any) -> str:
    file = job.chat_template or next(job.adapter.glob(TEMPLATE_FILE), None)
    if not (file or tokenizer.chat_template):
        raise UsageError(
            "neither the adapter nor its tokenizer has a chat template: give --chat-template"
        )
    return find_template(tokenizer, file)


def _require_fit(adapted: Adapted, rows: Sequence[Row]) -> None:
    vocabulary = len(adapted.model.get_input_embeddings().weight)
    require_rows_fit(rows, longest_row(adapted.model.config), vocabulary)


def _require_plain_logits(adapted: Adapted, row: Row) -> None:
    """We call the output layer ourselves, and would miss what the model does around it."""
    model, tokens = adapted.model, torch.tensor([row.tokens[:16]], device=adapted.device)
    own = model(input_ids=tokens, use_cache=False).logits[0].float()
    hidden = model.base_model(input_ids=tokens, use_cache=False).last_hidden_state[0]
    ours = NextToken.on(model)(hidden)[COMPLETION]
    if not torch.allclose(ours, own, rtol=1e-2, atol=1e-3, equal_nan=True):
        raise UsageError(
            f"the base, a {model.config.model_type}, changes its logits in a way that "
            "harness does not know, so its perplexity would be wrong here: score this "
            "adapter with harness lm-eval"
        )


def _logprobs_after(adapted: Adapted, tokens: Sequence[int], contexts: Sequence[int]) -> Tensor:
    model = ModelWithHead(adapted.model.base_model, NextToken.on(adapted.model))
    row, ends = (torch.tensor(part, device=adapted.device) for part in ([tokens], contexts))
    return model(row, ends - 1)[COMPLETION].log_softmax(1)


def _add_surprises(
    adapted: Adapted, results: list[dict[str, Any]], parts: list[list[Row]], key: str
) -> Tensor:
    """Each result gets the sum over its own rows, under `key`. Gives that of every token."""
    surprises = _read(adapted, [row for own in parts for row in own])
    remaining = iter(surprises)
    for result, own in zip(results, parts, strict=True):
        surprise = torch.cat([next(remaining) for _ in own])
        if not surprise.isfinite().all():
            raise HarnessError(f"the logits of row {result['id']} are not finite")
        result[key] = round(float(surprise.double().sum()), DECIMALS)
    return torch.cat(surprises)


def _read(adapted: Adapted, rows: Sequence[Row]) -> list[Tensor]:
    """For each row, the surprise of each token of its completion."""
    order = sorted(range(len(rows)), key=lambda index: len(rows[index].tokens))
    size = adapted.settings.batch
    found: dict[int, Tensor] = {}
    for start in tqdm(range(0, len(order), size), "evaluate", leave=False, disable=None):
        chosen = order[start : start + size]
        found |= zip(chosen, _read_batch(adapted, [rows[index] for index in chosen]), strict=True)
    return [found[index] for index in range(len(rows))]


def _read_batch(adapted: Adapted, rows: Sequence[Row]) -> Iterator[Tensor]:
    model = ModelWithHead(adapted.model.base_model, NextToken.on(adapted.model))
    batch = collate(rows, adapted.device)
    hidden = model.hidden_at(batch.tokens, batch.places)
    surprises = []
    pieces = (each.split(PLACES_AT_ONCE) for each in (hidden, batch.labels[COMPLETION]))
    for piece, wanted in zip(*pieces, strict=True):
        logits = model.heads(piece)[COMPLETION]
        surprises.append(logits.logsumexp(1) - logits.gather(1, wanted[:, None])[:, 0])
    yield from torch.cat(surprises).cpu().split([len(row.places) for row in rows])
