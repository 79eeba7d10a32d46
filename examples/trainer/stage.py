"""The same training as a DVC stage, with `harness.stage` around it."""

from train import fit

import harness

with harness.stage() as run:
    # Trainer's checkpoints and logs go to a folder that is no output of the stage.
    trainer, metrics = fit("logs", **run.config["finetune"])
    trainer.model.save_pretrained(run.output("adapter"))
    run.report(metrics={key: metrics[key] for key in ("train_loss", "eval_loss", "eval_accuracy")})
