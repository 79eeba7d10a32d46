"""Run rows through an adapted model in batches, and turn its logits into class names."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from attrs import frozen
from torch import Tensor
from tqdm import tqdm

from harness.adapters import Graphs
from harness.errors import HarnessError, UsageError
from harness.evaluation.metrics import Prediction
from harness.evaluation.scorers.interface import Adapted, Predicted
from harness.evaluation.texts import Encoder
from harness.identity.weights import digest_tensors
from harness.models.architecture import longest_row
from harness.tasks.classify.examples import LabelledText

if TYPE_CHECKING:
    from harness.evaluation.scorers.classify import ClassScorer

Forward = Callable[[Tensor, Tensor], dict[str, Tensor]]
_GPU_WIDTHS = 16
_NO_LIMIT = 1 << 30


@frozen
class TokenRow:
    tokens: Sequence[int]
    start: int = 0
    """Where the tokens of a candidate label begin."""


class ClassPredictor:
    def __init__(self, adapted: Adapted, scorer: "ClassScorer", encoder: Encoder) -> None:
        self._adapted, self._scorer, self._encoder = adapted, scorer, encoder
        self._forward: Forward = partial(scorer.forward, adapted.model, adapted.installed)
        if adapted.settings.graphs:
            self._forward = Graphs(adapted.installed, self._forward)

    @property
    def graph_replays(self) -> int:
        return self._forward.replays if isinstance(self._forward, Graphs) else 0

    def predict(self, examples: Sequence[LabelledText], *, baseline: bool) -> Predicted:
        adapted, scorer = self._adapted, self._scorer
        unseen = _count_unseen_labels(scorer.classes, examples)
        rows, truncated = scorer.encode(self._encoder, examples)
        # Where attention is bound, it has no window.
        window = _NO_LIMIT if scorer.auto_class else longest_row(adapted.model.config)
        run = partial(
            compute_logits,
            self._forward,
            rows,
            batch=adapted.settings.batch,
            padding=self._encoder.padding,
            device=adapted.device,
            limit=_require_rows_fit(rows, examples, adapted.model, window),
        )
        logits = {"predicted": run()}
        if baseline:
            with adapted.installed.without_delta():
                logits["base"] = run()
        ids = [example.id for example in examples]
        chosen = {key: _choose_classes(scorer.classes, logits[key], ids) for key in logits}
        predictions: list[Prediction] = [
            {"id": example.id, "label": example.labels} | {key: chosen[key][row] for key in chosen}
            for row, example in enumerate(examples)
        ]
        return Predicted(predictions, digest_tensors(logits["predicted"]), truncated, unseen)


@torch.no_grad()
def compute_logits(
    forward: Forward, rows: Sequence[TokenRow], *, batch: int, padding: int, device: str, limit: int
) -> dict[str, Tensor]:
    """In the order of `rows`. Rows of like length share a batch; none is wider than `limit`."""
    order = sorted(range(len(rows)), key=lambda index: len(rows[index].tokens))
    outputs = []
    for start in tqdm(range(0, len(order), batch), "evaluate", leave=False, disable=None):
        chosen = [rows[index] for index in order[start : start + batch]]
        width = len(chosen[-1].tokens)
        if device != "cpu":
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
    rows: Sequence[TokenRow], examples: Sequence[LabelledText], model: Any, window: int
) -> int:
    """Gives the most tokens that the model takes. No row is cut short here."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", _NO_LIMIT)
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
