"""The ways in which an adapted model classifies, and which of them an adapter is for."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from harness.adapters import InstalledAdapter
from harness.adapters.folder import AdapterFolder
from harness.adapters.selection import HEAD_NAMES
from harness.errors import UsageError
from harness.evaluation.scorers.interface import Adapted, Scorer
from harness.evaluation.scorers.predicting import ClassPredictor, TokenRow
from harness.evaluation.texts import Encoder
from harness.identity.note import Note
from harness.kernels.binding import is_routed
from harness.models.heads import Heads, ModelWithHead, last_places
from harness.tasks.classify.examples import LabelledText, class_names, majority_labels


class ClassScorer(Scorer):
    """It gives a row a logit for each class."""

    def predictor(self, adapted: Adapted, encoder: Encoder) -> ClassPredictor:
        return ClassPredictor(adapted, self, encoder)

    def majority_labels(self, examples: Sequence[LabelledText], note: Note) -> dict[str, str]:
        """With no record of the training labels, the commonest of these is the baseline."""
        return majority_labels(examples) | note.majority

    def encode(
        self, encoder: Encoder, examples: Sequence[LabelledText]
    ) -> tuple[list[TokenRow], int]:
        """The rows to run, and how many of the texts were cut short."""
        encoded = encoder.format.encode(examples)
        return [TokenRow(row.tokens) for row in encoded.rows], encoded.truncated

    @abstractmethod
    def forward(
        self, model: Any, installed: InstalledAdapter, tokens: Tensor, spans: Tensor
    ) -> dict[str, Tensor]:
        """`tokens` are right-padded, and `spans` holds each row's start and length."""


class OwnHeads(ClassScorer):
    """An adapter that harness trained, with linear heads on the last real token."""

    name = "heads"

    def roles(self, model: Any, installed: InstalledAdapter) -> dict[str, list[str]]:
        return {head: [f"heads.{head}"] for head in installed.note.labels}

    def forward(
        self, model: Any, installed: InstalledAdapter, tokens: Tensor, spans: Tensor
    ) -> dict[str, Tensor]:
        places = last_places(tokens, spans[:, 1])
        return ModelWithHead(model, cast(Heads, installed.heads))(tokens, places)


class SequenceClassification(ClassScorer):
    """PEFT's SEQ_CLS: the model's own head."""

    name, auto_class = "sequence classification", "AutoModelForSequenceClassification"

    def config_changes(self, encoder: Encoder) -> dict[str, Any]:
        (names,) = self.classes.values()
        # A decoder finds its last real token by the padding's id.
        return {"num_labels": len(names), "pad_token_id": encoder.padding}

    def roles(self, model: Any, installed: InstalledAdapter) -> dict[str, list[str]]:
        (head,) = self.classes
        return {head: [name for name in HEAD_NAMES if hasattr(model, name)]}

    def forward(
        self, model: Any, installed: InstalledAdapter, tokens: Tensor, spans: Tensor
    ) -> dict[str, Tensor]:
        return dict.fromkeys(self.classes, _logits(model, tokens, spans).float())


class LabelLikelihood(ClassScorer):
    """PEFT's CAUSAL_LM: a class's logit is the log-probability of its name after the text."""

    name, auto_class = "label likelihood", "AutoModelForCausalLM"
    uses_output_layer = True

    def encode(
        self, encoder: Encoder, examples: Sequence[LabelledText]
    ) -> tuple[list[TokenRow], int]:
        (names,) = self.classes.values()
        super().encode(encoder, examples)  # it refuses a text that has no tokens
        encoded = (encoder.encode_labelled(example.text, names) for example in examples)
        return [TokenRow(row, start) for rows, start in encoded for row in rows], 0

    def forward(
        self, model: Any, installed: InstalledAdapter, tokens: Tensor, spans: Tensor
    ) -> dict[str, Tensor]:
        logits = _logits(model, tokens, spans)[:, :-1].float()
        chosen = logits.gather(-1, tokens[:, 1:, None]).squeeze(-1) - logits.logsumexp(-1)
        place = torch.arange(1, tokens.shape[1], device=tokens.device)
        in_label = (place >= spans[:, :1]) & (place < spans[:, 1:])
        return dict.fromkeys(self.classes, chosen.where(in_label, 0).sum(-1, keepdim=True))


def _logits(model: Any, tokens: Tensor, spans: Tensor) -> Tensor:
    # Bound kernels take no mask, and being causal need none for padding on the right.
    place = torch.arange(tokens.shape[1], device=tokens.device)
    mask = None if is_routed(model) else (place < spans[:, 1:]).long()
    return model(input_ids=tokens, attention_mask=mask, use_cache=False).logits


def choose_scorer(
    adapter: AdapterFolder,
    base_config: Mapping[str, Any],
    examples: Sequence[LabelledText],
    classes: Sequence[str],
) -> ClassScorer:
    """`classes` names the logits of an adapter that does not say what they stand for."""
    if (task := adapter.note.format.get("task", "classify")) != "classify":
        raise UsageError(
            f"this adapter was trained to {task}, in a format of its own: score it with the "
            "pipeline's evaluate stage"
        )
    heads = list(examples[0].labels)
    if adapter.note.labels or adapter.heads:
        if classes:
            raise UsageError("this adapter lists its own classes, so --classes has no use")
        known = adapter.note.labels
        if unknown := [head for head in heads if known and head not in known]:
            raise UsageError(f"the adapter has no head {unknown[0]}; it has {', '.join(known)}")
        return OwnHeads({head: known.get(head, []) for head in heads})
    if len(heads) != 1:
        raise UsageError(f"this adapter predicts one label, not {len(heads)}: give one --label")
    trained_as = str((adapter.config.get("auto_mapping") or {}).get("base_model_class"))
    kind = adapter.config.get("task_type")
    if kind == "SEQ_CLS" or (not kind and trained_as.endswith("ForSequenceClassification")):
        return SequenceClassification({heads[0]: _name_logits(adapter, base_config, classes)})
    if kind == "CAUSAL_LM" or (not kind and trained_as.endswith(_LANGUAGE_MODELS)):
        names = list(classes) or class_names(examples)[heads[0]]
        if len(names) < 2:
            raise UsageError("a language model needs two labels or more to choose from: --classes")
        return LabelLikelihood({heads[0]: names})
    raise UsageError(
        f"the adapter's task_type is {kind}, and harness evaluate scores SEQ_CLS, CAUSAL_LM and "
        "harness's own heads; for another task, call harness.install_adapter in your evaluator"
    )


_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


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
