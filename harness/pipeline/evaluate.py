"""Score the adapter on the test split, with adapted-native arithmetic."""

from attrs import frozen

from harness.config import Evaluate, Kernels, Runtime
from harness.data.examples import read_examples
from harness.evaluation.report import score_table, write_metrics, write_predictions
from harness.evaluation.scoring import Job, score_adapter
from harness.kernels.binding import model_backends
from harness.kernels.clearance import require_gated, require_gated_launches
from harness.models.determinism import set_determinism
from harness.receipts.recording import Run, stage

PREDICTIONS = "artifacts/evaluate/predictions.jsonl"


@frozen
class Config:
    runtime: Runtime
    kernels: Kernels
    evaluate: Evaluate

    @property
    def backends(self) -> dict[str, str]:
        delta = {"delta": self.evaluate.delta} if self.evaluate.arithmetic == "native" else {}
        return model_backends(self.kernels.use, self.runtime.device, "bf16") | delta

    def __attrs_post_init__(self) -> None:
        self.evaluate.require_possible(self.runtime)


def require_gates(run: Run[Config]) -> None:
    set_determinism(run.config.runtime, seed=0)
    require_gated(run.upstream, run.runtime(), run.config.backends, "bf16")


def main() -> None:
    with stage(Config, accept=require_gates) as run:
        job = Job(
            base=run.input("artifacts/build"),
            adapter=run.input("artifacts/train/adapter"),
            tokenizer=run.input("artifacts/data/tokenizer.json"),
            examples=read_examples(run.input("artifacts/data/test.jsonl")),
            settings=run.config.evaluate,
            device=run.config.runtime.device,
            use=run.config.kernels.use,
        )
        scored = score_adapter(job, run)
        require_gated_launches(run.upstream, scored.usage.launches)
        write_predictions(run.output(PREDICTIONS), scored.predictions)
        write_metrics(run.output("artifacts/evaluate/metrics.json"), scored.results["scores"])
        run.report(**scored.results, predictions=PREDICTIONS)
    print(*score_table(scored.results["scores"]), sep="\n")
