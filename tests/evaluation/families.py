"""Common architectures and PEFT's ways to save, with the logits that PEFT itself gives them."""

from pathlib import Path
from unittest.mock import patch

import peft
import torch
import transformers as hf

from harness.evaluation.scorers import classify
from harness.kernels.packages import hide_fla
from tests.evaluation.bench import ROWS, WORDS, evaluate, tokens_of, word_tokenizer

_SMALL = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": 1,
    "eos_token_id": 1,
    "pad_token_id": None,
}
_DECODER = _SMALL | {"num_key_value_heads": 2, "head_dim": 8}
_ENCODER = _SMALL | {"pad_token_id": 0}
_HYBRID = _DECODER | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32}
_SIGLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
_SIGLIP |= {"vision_use_head": False}  # as it is published
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
DECODERS = {
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": 4},
    "qwen2": _DECODER | {"tie_word_embeddings": True},
    "qwen3": _DECODER,
    "qwen3_5_text": _HYBRID,
    "qwen3_5": {"text_config": _HYBRID, "vision_config": _QWEN_TOWER},
    "gemma": _DECODER,
    "gemma2": _DECODER,
    "gemma3_text": _DECODER,
    "gemma3": {"text_config": _DECODER, "vision_config": _SIGLIP, "mm_tokens_per_image": 4},
    "phi": _SMALL,
    "phi3": _SMALL,
    "gpt2": _SMALL,
    "gpt_neox": _SMALL,
    "opt": _ENCODER | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "bloom": _SMALL,
    "falcon": _SMALL,
    "olmo2": _DECODER,
    "granite": _DECODER,
    "smollm3": _DECODER,
}
ENCODERS = {
    "bert": _ENCODER,
    "roberta": _ENCODER,
    "xlm-roberta": _ENCODER,
    "distilbert": _ENCODER | {"hidden_dim": 48},
    "electra": _ENCODER | {"embedding_size": 16},
    "deberta-v2": _ENCODER | {"pooler_hidden_size": 32},
    "modernbert": _ENCODER | {"cls_token_id": 1, "sep_token_id": 1},
    "albert": _ENCODER | {"embedding_size": 16},
}
FAMILIES = DECODERS | ENCODERS
_NEW_POOLER = ("bert", "albert", "deberta-v2")  # a masked language model has none
_WHOLE, _EMBEDDINGS = {"save_embedding_layers": True}, "the embeddings"
# LoraConfig's arguments, save_pretrained's, and how many tokens the vocabulary gains.
SAVES = {
    "all-linear": ({}, {}, 0),
    "text-only": ({"exclude_modules": ".*(visual|vision).*"}, {}, 0),
    "with-embeddings": ({}, _WHOLE, 0),
    "whole": ({"modules_to_save": _EMBEDDINGS}, {}, 0),
    "whole-with-embeddings": ({"modules_to_save": _EMBEDDINGS}, _WHOLE, 0),
    "embedding-delta": ({"target_modules": _EMBEDDINGS}, {}, 0),
    "embedding-delta-alone": ({"target_modules": _EMBEDDINGS}, {"save_embedding_layers": False}, 0),
    "biases": ({"bias": "all"}, {}, 0),
    "no-task": ({"task_type": None}, {}, 0),
    "grown": ({}, _WHOLE, 3),
    "grown-whole": ({"modules_to_save": _EMBEDDINGS}, _WHOLE, 3),
    "grown-delta": ({"target_modules": _EMBEDDINGS}, _WHOLE, 3),
    "grown-embedding": ({"modules_to_save": ["embed_tokens"]}, _WHOLE, 3),
    "grown-head": ({"modules_to_save": ["lm_head"]}, _WHOLE, 3),
    "shrunk": ({}, _WHOLE, -2),
}
TEXTS = [text for text, _ in ROWS if not {"w54", "w55"} & set(text.split())][:6]
_LABELS = [WORDS.index(label) for label in "012"]


def _save_base(family):
    hide_fla()
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **FAMILIES[family])
    model = _language_model(family).from_config(config)
    for tensor in model.parameters():
        if tensor.ndim == 2:
            tensor.data.normal_(std=0.1)
    model.bfloat16().save_pretrained("base")
    word_tokenizer().save("words.json")
    rows = (f"{text},{index % 3}\n" for index, text in enumerate(TEXTS))
    Path("rows.csv").write_text("text,label\n" + "".join(rows))


def _language_model(family):
    if "vision_config" in FAMILIES[family]:
        return hf.AutoModelForImageTextToText
    return hf.AutoModelForMaskedLM if family in ENCODERS else hf.AutoModelForCausalLM


def _load(family, task, gained):
    if task == "SEQ_CLS":
        config = hf.AutoConfig.from_pretrained("base", num_labels=3)
        model = hf.AutoModelForSequenceClassification.from_pretrained("base", config=config)
    else:
        model = _language_model(family).from_pretrained("base")
    if gained:
        model.resize_token_embeddings(len(WORDS) + gained, mean_resizing=False)
    return model


def prepare(family, task, save):
    """Writes base/ and adapter/ here. Gives PEFT's logits in FP32, with its delta and without."""
    _save_base(family)
    settings, saving, gained = SAVES[save]
    model = _load(family, task, gained)
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [name.rpartition(".")[2] for name, module in model.named_modules() if module in layers]
    settings = {key: names if value is _EMBEDDINGS else value for key, value in settings.items()}
    if task == "SEQ_CLS" and family in _NEW_POOLER:
        settings["modules_to_save"] = [*settings.get("modules_to_save", []), "pooler"]
    settings = {"r": 4, "task_type": task, "target_modules": "all-linear"} | settings
    trained = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for tensor in trained.parameters():
        if tensor.requires_grad:
            tensor.data += 0.1 * torch.randn_like(tensor)
    trained.save_pretrained("adapter", **saving)
    loaded = peft.PeftModel.from_pretrained(_load(family, task, gained), "adapter").float().eval()
    with_delta = _logits(loaded, task)
    with loaded.disable_adapter():
        return with_delta, _logits(loaded, task)


@torch.no_grad()
def _logits(model, task):
    rows = [model(input_ids=tokens_of(text)).logits[0] for text in TEXTS]
    if task != "SEQ_CLS":
        rows = [row[-1].log_softmax(-1)[_LABELS] for row in rows]
    return torch.stack(rows)


def scored(*arguments):
    """The logits that `harness evaluate` chose its predictions from."""
    with patch.object(classify, "_choose_classes", wraps=classify._choose_classes) as choose:
        files = ["--base=base", "--adapter=adapter", "--data=rows.csv", "--tokenizer=words.json"]
        evaluate(*files, "--batch=7", *arguments)
    return choose.call_args_list[0].args[1]["label"].view(len(TEXTS), -1)


def error(found, expected):
    return float((found - expected).abs().max() / expected.abs().max())
