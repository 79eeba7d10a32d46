"""Score an export's files as their consumer runs them, on the rows that `evaluate` scored."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

from attrs import frozen

from harness.data.rows import COMPLETION
from harness.data.tokens import decode_exactly
from harness.evaluation.metrics import Prediction
from harness.evaluation.reference import ReferenceRow
from harness.evaluation.reference_rows import describe_prompt
from harness.export.loaded import LoadedExport
from harness.export.source import Source
from harness.serving.divergence import ask, bound_for, divergence
from harness.serving.model import ServedModel, prompt_fault
from harness.serving.scoring import Question
from harness.tasks.generate import GenerateFormat


@frozen
class Measured:
    divergence: float
    bound: float
    first_token_bound: float


def measure(model: ServedModel, rows: Sequence[ReferenceRow]) -> tuple[Measured, str | None]:
    """With a fault if the delta is lost, which the score may not show when it gained little."""
    answers = ask(model, rows)
    found, from_base = (divergence(rows, answers, base=base).nats for base in (False, True))
    bounds = bound_for(rows, answers), bound_for(rows, [own[:1] for own in answers])
    fault = f"it is {found:.3g} nats from the adapter, and only {from_base:.3g} from the base alone"
    return Measured(found, *bounds), fault if from_base < found else None


def make_questions(
    source: Source, examples: Sequence[Any], native: Sequence[Prediction]
) -> list[Question]:
    form, questions = cast(GenerateFormat, source.format), []
    for example, scored in zip(examples, native, strict=True):
        encode = form.encode if form.has_prompts else form.encode_for_training
        parts = [(list(row.tokens), row.start) for row in encode([example]).rows]
        starts = (
            form.encode_prompts([example], source.adapter.note).rows if form.has_prompts else ()
        )
        start = next((list(row.tokens) for row in starts), None)
        label, written = (scored[column][COMPLETION] for column in ("label", "predicted"))
        prompt = describe_prompt(form, example)
        questions.append(Question(example.id, prompt, start, parts, label, written))
    return questions


def find_prompt_fault(
    model: ServedModel, source: Source, questions: Sequence[Question]
) -> str | None:
    """The rows are scored in training's tokens, which the export must therefore give too."""
    faults = [(one.id, fault) for one in questions if (fault := prompt_fault(model, one.prompt))]
    for name, fault in faults:
        around = slice(max(fault.place - 4, 0), fault.place + 12)
        found, trained = (
            decode_exactly(source.format.tokenizer, tokens[around])
            for tokens in (fault.found, fault.trained)
        )
        return (
            f"its {fault.cause} changes {len(faults):,} of the test rows: row {name} gets "
            f"{fault.describe()}, with {found!r} for {trained!r}"
        )
    return None


def classify_all(
    model: LoadedExport, source: Source, examples: Sequence[Any]
) -> tuple[list[Prediction], bool]:
    """With whether the export's tokenizer gives every text the tokens that it had."""
    (head,), rows = source.adapter.note.labels, source.format.encode(examples).rows
    by_length, chosen = defaultdict(list), dict[int, int]()
    for index, row in enumerate(rows):
        by_length[len(row.tokens)].append(index)
    for alike in by_length.values():
        for first in range(0, len(alike), model.batch):
            some = alike[first : first + model.batch]
            logprobs = model.logprobs([list(rows[index].tokens) for index in some])
            chosen |= dict(zip(some, logprobs.argmax(1).tolist(), strict=True))
    predictions: list[Prediction] = [
        {"id": one.id, "label": one.labels, "predicted": {head: source.labels[chosen[index]]}}
        for index, one in enumerate(examples)
    ]
    trained = source.format.tokenizer
    return predictions, all(
        model.tokenize(one.text, special=True) == trained.encode(one.text, verbose=False)
        for one in examples
    )
