"""From a base, an adapter and examples to predictions, scores and their identities."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from harness.data.examples import digest_rows
from harness.errors import UsageError
from harness.evaluation.adapted import BACKBONE, load_adapted, role_of
from harness.evaluation.metrics import Prediction, score_head
from harness.evaluation.reference import Reference
from harness.evaluation.scorers.interface import Job, Predicted
from harness.evaluation.text_metrics import describe_metrics, load_metrics
from harness.identity.roles import SCORE_LABEL, score_identity
from harness.kernels.usage import Usage
from harness.receipts.results import ScoreResults, SplitScores
from harness.recording.stage import Run


@frozen
class Scored:
    predictions: list[Prediction]
    validation: list[Prediction]
    results: ScoreResults
    usage: Usage
    reference: Reference | None


def score_adapter(job: Job, run: Run[Any], *, reference: bool = False) -> Scored:
    """With a process group, every rank calls this, and the model is sharded over them."""
    if not job.examples:
        raise UsageError("there are no rows to score")
    load_metrics(job.settings.metrics)  # before anything slow
    code = describe_metrics(job.settings.metrics)
    sources = {"metric_sources": code} if code else {}
    loaded = load_adapted(job)
    scorer, validation = loaded.scorer, None
    with loaded.bound() as usage:
        test = scorer.predict(loaded.adapted, job.examples, baseline=True)
        if job.validation:
            validation = scorer.predict(loaded.adapted, job.validation, baseline=False)
        kept = scorer.reference(loaded.adapted, job.examples, test.rows) if reference else None
    described = loaded.describe(run, usage, **sources)
    identities = described["identities"]
    heads = {head: identities.get(role_of(head), identities[BACKBONE]) for head in scorer.classes}
    results = ScoreResults(
        **_score(job.examples, test, heads),
        **described,
        metric_sources=code or None,
        graph_replays=loaded.adapted.installed.graph_replays,
        validation=SplitScores(**_score(job.validation, validation, heads)) if validation else None,
    )
    return Scored(test.rows, validation.rows if validation else [], results, usage, kept)


def _score(examples: Sequence[Any], found: Predicted, heads: Mapping[str, str]) -> dict[str, Any]:
    """The fields of `SplitScores`. `heads` has the identity of each."""
    rows, metrics = digest_rows(examples), found.rows[0].get("metrics", ())
    scores = {
        head: evolve(
            score_head(found.rows, head, found.majority.get(head), metrics),
            identity=score_identity(identity, rows),
            label=SCORE_LABEL,
        )
        for head, identity in heads.items()
    }
    return {
        "rows": rows,
        "logits": found.logits,
        "unseen_labels": found.unseen_labels,
        "truncated": found.truncated,
        "scores": scores,
    }
