"""An ordinary Trainer and PEFT script, which knows nothing of harness."""

import argparse
import json
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    EvalPrediction,
    Trainer,
    TrainingArguments,
    set_seed,
)


def accuracy(found: EvalPrediction) -> dict[str, float]:
    return {"accuracy": float((found.predictions.argmax(-1) == found.label_ids).mean())}


def fit(out: str, lr: float, steps: int, seed: int) -> tuple[Trainer, dict[str, float]]:
    set_seed(seed)  # before the head and the LoRA factors are drawn; Trainer's own comes too late
    tokenizer = AutoTokenizer.from_pretrained("base")
    base = AutoModelForSequenceClassification.from_pretrained("base", dtype=torch.float32)
    lora = LoraConfig(task_type="SEQ_CLS", target_modules="all-linear", lora_dropout=0.1)

    def read(path: str) -> list[dict[str, object]]:
        rows = map(json.loads, Path(path).read_text().splitlines())
        return [{**tokenizer(row["text"]), "label": row["label"]} for row in rows]

    trainer = Trainer(
        get_peft_model(base, lora),
        TrainingArguments(
            out, learning_rate=lr, max_steps=steps, seed=seed, full_determinism=True, report_to=[]
        ),
        train_dataset=read("train.jsonl"),
        eval_dataset=read("test.jsonl"),
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    return trainer, trainer.train().metrics | trainer.evaluate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="out")
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    trainer, metrics = fit(**vars(parser.parse_args()))
    trainer.save_model()
    trainer.save_state()
    trainer.save_metrics("all", metrics, combined=False)


if __name__ == "__main__":
    main()
