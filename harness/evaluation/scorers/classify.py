"""The ways in which an adapted model classifies, and which of them an adapter is for."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import takewhile
from typing import Any, cast

import torch
from attrs import frozen
from torch import Tensor
from tqdm import tqdm

from harness.adapters import Graphs
from harness.adapters.folder import AdapterFolder
from harness.adapters.selection import HEAD_NAMES
from harness.data.rows import Encoded, Row
from harness.data.tokens import TOKENIZER_FILE, load_tokenizer, open_ended
from harness.errors import HarnessError, UsageError
from harness.evaluation.loading import is_language_model, require_same_format, trained_as
from harness.evaluation.metrics import DECIMALS, Prediction
from harness.evaluation.reference import SCALES, Reference, ReferenceRow
from harness.evaluation.reference_rows import ROWS, choose_places
from harness.evaluation.scorers.interface import NO_LIMIT, Adapted, Job, Predicted, Scorer
from harness.identity.adapter import Note
from harness.identity.base import read_config
from harness.identity.weights import digest_tensors
from harness.kernels.binding import is_routed
from harness.kernels.portable.mode import is_portable
from harness.models.heads import Heads, ModelWithHead, last_places
from harness.models.loading import longest_row
from harness.tasks.classify import ClassifyFormat, LabelledText, class_names, majority_labels

Forward = Callable[[Tensor, Tensor], dict[str, Tensor]]
_GPU_WIDTHS = 16


@frozen
class ClassScorer(Scorer):
    """It gives a row a logit for each class."""

    padding: int

    @abstractmethod
    def forward(self, adapted: Adapted, tokens: Tensor, spans: Tensor) -> dict[str, Tensor]:
        """`tokens` are right-padded, and `spans` holds each row's start and length."""

    def encode(self, examples: Sequence[LabelledText]) -> Encoded:
        return self.format.encode(examples)

    def predict(self, adapted: Adapted, examples: Sequence[Any], *, baseline: bool) -> Predicted:
        unseen, encoded = _count_unseen_labels(self.classes, examples), self.encode(examples)
        logits = self._logits(adapted, examples, encoded.rows, baseline=baseline)
        ids = [example.id for example in examples]
        chosen = {key: _choose_classes(self.classes, logits[key], ids) for key in logits}
        predictions: list[Prediction] = [
            {"id": example.id, "label": example.labels} | {key: chosen[key][row] for key in chosen}
            for row, example in enumerate(examples)
        ]
        # With no record of the training labels, the commonest of these is the baseline.
        majority = majority_labels(examples) | adapted.installed.note.majority
        digest = digest_tensors(logits["predicted"])
        return Predicted(predictions, digest, encoded.truncated, unseen, majority)

    def infer(self, adapted: Adapted, examples: Sequence[Any], note: Note) -> Predicted:
        encoded, ids = self.encode(examples), [example.id for example in examples]
        found = self._logits(adapted, examples, encoded.rows, baseline=False)
        logits = found["predicted"]
        rows: list[dict[str, Any]] = [
            {"id": name, "predicted": chosen, "probabilities": {}}
            for name, chosen in zip(ids, _choose_classes(self.classes, logits, ids), strict=True)
        ]
        for head, names in self.classes.items():
            shares = logits[head].view(len(ids), len(names)).double().softmax(dim=1).tolist()
            for row, own in zip(rows, shares, strict=True):
                rounded = (round(share, DECIMALS) for share in own)
                row["probabilities"][head] = dict(zip(names, rounded, strict=True))
        return Predicted([*rows], digest_tensors(logits), encoded.truncated)

    def _logits(
        self, adapted: Adapted, examples: Sequence[Any], rows: Sequence[Row], *, baseline: bool
    ) -> dict[str, dict[str, Tensor]]:
        """By column of the predictions and by head."""
        # Where attention is bound, some families' window is not seen.
        window = NO_LIMIT if self.auto_class else longest_row(adapted.model.config)
        limit = _require_rows_fit(rows, examples, adapted.model, window)
        forward: Forward = partial(self.forward, adapted)
        with ExitStack() as stack:
            if adapted.settings.graphs:
                forward = stack.enter_context(closing(Graphs(adapted.installed, forward)))
            run = partial(compute_logits, forward, rows, adapted, self.padding, limit)
            logits = {"predicted": run()}
            if baseline:
                with adapted.installed.without_delta():
                    logits["base"] = run()
        return logits


class OwnHeads(ClassScorer):
    """An adapter that harness trained, with linear heads on the last real token."""

    name = "heads"

    def roles(self, adapted: Adapted) -> dict[str, list[str]]:
        return {head: [f"heads.{head}"] for head in adapted.installed.note.labels}

    def forward(self, adapted: Adapted, tokens: Tensor, spans: Tensor) -> dict[str, Tensor]:
        places = last_places(tokens, spans[:, 1])
        return ModelWithHead(adapted.model, cast(Heads, adapted.installed.heads))(tokens, places)

    def reference(
        self, adapted: Adapted, examples: Sequence[Any], predictions: Sequence[Prediction]
    ) -> Reference:
        if len(self.classes) > 1:
            return super().reference(adapted, examples, predictions)

        def read(row: Row, _: Sequence[int]) -> Tensor:
            forward, limit = partial(self.forward, adapted), longest_row(adapted.model.config)
            (logits,) = compute_logits(forward, [row], adapted, self.padding, limit).values()
            return logits.log_softmax(1)

        chosen, rows = [examples[index] for index in range(len(examples))[:ROWS]], []
        for example, row in zip(chosen, self.encode(chosen).rows, strict=True):
            whole = [len(row.tokens)]
            places = choose_places(adapted.installed, partial(read, row), whole, lambda _: [])
            rows.append(ReferenceRow(example.id, list(row.tokens), places))
        return Reference(rows, [], list(SCALES))


class SequenceClassification(ClassScorer):
    """PEFT's SEQ_CLS: the model's own head."""

    name, auto_class = "sequence classification", "AutoModelForSequenceClassification"

    def config_changes(self) -> dict[str, Any]:
        (names,) = self.classes.values()
        # A decoder finds its last real token by the padding's id.
        return {"num_labels": len(names), "pad_token_id": self.padding}

    def roles(self, adapted: Adapted) -> dict[str, list[str]]:
        (head,) = self.classes
        return {head: [name for name in HEAD_NAMES if hasattr(adapted.model, name)]}

    def forward(self, adapted: Adapted, tokens: Tensor, spans: Tensor) -> dict[str, Tensor]:
        return dict.fromkeys(self.classes, _logits(adapted.model, tokens, spans).float())


class LabelLikelihood(ClassScorer):
    """PEFT's CAUSAL_LM: a class's logit is the log-probability of its name after the text."""

    name, auto_class = "label likelihood", "AutoModelForCausalLM"
    uses_output_layer = True

    def encode(self, examples: Sequence[LabelledText]) -> Encoded:
        (names,) = self.classes.values()
        super().encode(examples)  # it refuses a text that has no tokens
        encoded = (encode_labelled(self.format.tokenizer, row.text, names) for row in examples)
        return Encoded([Row(row, {}, start) for rows, start in encoded for row in rows], 0)

    def forward(self, adapted: Adapted, tokens: Tensor, spans: Tensor) -> dict[str, Tensor]:
        logits = _logits(adapted.model, tokens, spans)[:, :-1].float()
        chosen = logits.gather(-1, tokens[:, 1:, None]).squeeze(-1) - logits.logsumexp(-1)
        place = torch.arange(1, tokens.shape[1], device=tokens.device)
        in_label = (place >= spans[:, :1]) & (place < spans[:, 1:])
        return dict.fromkeys(self.classes, chosen.where(in_label, 0).sum(-1, keepdim=True))


def encode_labelled(tokenizer: Any, text: str, names: Sequence[str]) -> tuple[list[list[int]], int]:
    """The text with each label, tokenized as one, and where the labels' tokens begin.

    Alone, a label may get other tokens, and a text an end token. If a label takes over the
    text's last token, every candidate is scored from there.
    """
    alone, *rows = open_ended(tokenizer, [text, *(f"{text} {name}" for name in names)])
    columns = zip(alone, *rows, strict=False)
    start = max(1, sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns)))
    endings = {tuple(row[start:]) for row in rows}
    if len(endings) < len(rows) or not all(endings):
        raise UsageError("the tokenizer does not tell all of the labels apart")
    return rows, start


def _logits(model: Any, tokens: Tensor, spans: Tensor) -> Tensor:
    # Bound kernels take no mask, and being causal need none for padding on the right.
    place = torch.arange(tokens.shape[1], device=tokens.device)
    mask = None if is_routed(model) else (place < spans[:, 1:]).long()
    return model(input_ids=tokens, attention_mask=mask, use_cache=False).logits


def choose_scorer(job: Job, adapter: AdapterFolder) -> Scorer:
    config: Mapping[str, Any] = read_config(job.base)
    kind, classes = _choose_kind(job, adapter, config)
    place, trained = job.tokenizer, {} if kind.auto_class else adapter.note.format
    if not (kind.auto_class or trained) and place.is_dir():
        place /= TOKENIZER_FILE  # from before formats, when it was always this one file
    if (form := job.format) is None:
        limit, suffix = trained.get("max_tokens", NO_LIMIT), trained.get("suffix", "")
        form = ClassifyFormat(load_tokenizer(place), limit, suffix)
        require_same_format(trained, form)
    own = (config.get("text_config") or config).get("pad_token_id")
    paddings = (own, form.tokenizer.pad_token_id, form.tokenizer.eos_token_id, 0)
    return kind(classes, form, place, next(token for token in paddings if token is not None))


def _choose_kind(
    job: Job, adapter: AdapterFolder, base_config: Mapping[str, Any]
) -> tuple[type[ClassScorer], dict[str, list[str]]]:
    heads = list(job.examples[0].labels if job.examples else adapter.note.labels or ["label"])
    if adapter.note.labels or adapter.heads:
        if job.classes:
            raise UsageError("this adapter lists its own classes, so --classes has no use")
        known = adapter.note.labels
        if unknown := [head for head in heads if known and head not in known]:
            raise UsageError(f"the adapter has no head {unknown[0]}; it has {', '.join(known)}")
        return OwnHeads, {head: known.get(head, []) for head in heads}
    if len(heads) != 1:
        raise UsageError(f"this adapter predicts one label, not {len(heads)}: give one --label")
    kind, base_class = adapter.config.get("task_type"), trained_as(adapter.config)
    if kind == "SEQ_CLS" or (not kind and base_class.endswith("ForSequenceClassification")):
        return SequenceClassification, {heads[0]: _name_logits(adapter, base_config, job.classes)}
    if is_language_model(adapter.config):
        names = list(job.classes) or class_names(job.examples).get(heads[0], [])
        if len(names) < 2:
            raise UsageError("a language model needs two labels or more to choose from: --classes")
        return LabelLikelihood, {heads[0]: names}
    raise UsageError(
        f"the adapter's task_type is {kind}, and harness evaluate scores SEQ_CLS, CAUSAL_LM and "
        "harness's own heads; for another task, call harness.install_adapter in your evaluator"
    )


def _name_logits(
    adapter: AdapterFolder, base_config: Mapping[str, Any], classes: Sequence[str]
) -> list[str]:
    """PEFT saves no class names. They are those given, or the base's, or the logits' numbers."""
    last = ("classifier", "score", "classifier.out_proj")
    endings = tuple(f".{name}.{tensor}" for name in last for tensor in ("weight", "lora_B.weight"))
    sizes = [len(t) for key, t in adapter.tensors.items() if key.endswith(endings) and t.ndim == 2]
    named = base_config.get("id2label") or {}
    count = sizes[0] if sizes else len(classes) or len(named) or 2
    if count < 2:
        raise UsageError("the adapter's head has one output, which is a regression, not classes")
    if classes and len(classes) != count:
        raise UsageError(f"--classes names {len(classes)}, and the adapter's head has {count}")
    own = [str(named.get(str(index), "LABEL_")) for index in range(count)]
    if len(named) != count or any(name.startswith("LABEL_") for name in own):
        own = [str(index) for index in range(count)]
    return list(classes) or own


@torch.no_grad()
def compute_logits(
    forward: Forward, rows: Sequence[Row], adapted: Adapted, padding: int, limit: int
) -> dict[str, Tensor]:
    """In the order of `rows`. Rows of like length share a batch; none is wider than `limit`."""
    order = sorted(range(len(rows)), key=lambda index: len(rows[index].tokens))
    batch, device, outputs = adapted.settings.batch, adapted.device, []
    for start in tqdm(range(0, len(order), batch), "evaluate", leave=False, disable=None):
        chosen = [rows[index] for index in order[start : start + batch]]
        width = len(chosen[-1].tokens)
        if device != "cpu" and not is_portable():
            # Few widths make few graphs. And transformers drops the mask of a batch with no
            # padding, except in a graph, so some padding keeps both on the same kernel.
            width = min(limit, (width // _GPU_WIDTHS + 1) * _GPU_WIDTHS)
        tokens = [[*row.tokens, *[padding] * (width - len(row.tokens))] for row in chosen]
        spans = [(row.start, len(row.tokens)) for row in chosen]
        outputs.append(forward(*(torch.tensor(part, device=device) for part in (tokens, spans))))
    back = torch.tensor(order).argsort()
    return {head: torch.cat([out[head] for out in outputs]).cpu()[back] for head in outputs[0]}


def _choose_classes(
    classes: Mapping[str, Sequence[str]], logits: Mapping[str, Tensor], ids: Sequence[str]
) -> list[dict[str, str]]:
    chosen = {}
    for head, names in classes.items():
        by_row = logits[head].view(len(ids), len(names))
        # argmax would take a NaN for the largest, and give a score as if nothing were wrong.
        if broken := (~by_row.isfinite().all(dim=1)).nonzero().flatten().tolist():
            raise HarnessError(
                f"the logits of {head} are not finite in {len(broken)} rows, as {ids[broken[0]]}"
            )
        chosen[head] = [names[index] for index in by_row.argmax(dim=1).tolist()]
    return [{head: chosen[head][row] for head in chosen} for row in range(len(ids))]


def _count_unseen_labels(
    classes: Mapping[str, Sequence[str]], examples: Sequence[LabelledText]
) -> dict[str, int]:
    """Such rows count as wrong. If they are most of the rows, the labels are spelt another way."""
    unseen = {}
    for head, names in classes.items():
        known = set(names)
        labels = [label for example in examples if (label := example.labels[head]) is not None]
        if not labels:
            raise UsageError(f"no row to score has a label for the head {head!r}")
        strange = [label for label in labels if label not in known]
        if 2 * len(strange) > len(labels):
            raise UsageError(
                f"{len(strange)} of {len(labels)} labels of {head}, as {strange[0]!r}, are not "
                f"among its classes ({', '.join(names[:8])}{', ...' * (len(names) > 8)}); "
                "for an adapter that lists none, give them in order with --classes"
            )
        unseen[head] = len(strange)
    return unseen


def _require_rows_fit(
    rows: Sequence[Row], examples: Sequence[LabelledText], model: Any, window: int
) -> int:
    """Gives the most tokens that the model takes. No row is cut short here."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", NO_LIMIT)
    positions = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    limit -= 0 if positions is None else positions + 1  # RoBERTa's start after the padding's id
    limit = min(limit, window)
    vocabulary = len(model.get_input_embeddings().weight)
    for index, row in enumerate(rows):
        name = examples[index * len(examples) // len(rows)].id
        if not 0 < len(row.tokens) <= limit:
            raise UsageError(
                f"row {name} has {len(row.tokens)} tokens; the base takes 1 to {limit}"
            )
        if max(row.tokens) >= vocabulary:
            raise UsageError(f"row {name} has a token that the base lacks: is this its tokenizer?")
    return limit
