"""One module a task, by its name in `data.task`. Training imports none of them."""

from harness.evaluation.scorers import classify, generate

SCORERS = {"classify": classify.choose_scorer, "generate": generate.choose_scorer}
