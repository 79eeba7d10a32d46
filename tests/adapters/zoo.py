"""Small random models, and real PEFT adapters for them."""

import copy
import functools
import importlib
import inspect
import json
import warnings
from collections import OrderedDict

import pytest
import torch
import transformers as hf
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn

from harness import install_adapter
from harness.errors import AdapterRefused
from harness.identity.weights import digest_tensors

PREFIX = "base_model.model."
TOKENS = torch.randint(3, 61, (2, 9), generator=torch.Generator().manual_seed(0))
_DECODER = {
    "vocab_size": 61,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
}
_QWEN = _DECODER | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "head_dim": 32,
}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_BERT = {key: _DECODER[key] for key in list(_DECODER)[:5]} | {"num_labels": 3}
_GPT2 = {"vocab_size": 61, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN_MOE = _QWEN | _EXPERTS | {"shared_expert_intermediate_size": 24}
_NEMOTRON = {key: _DECODER[key] for key in _DECODER.keys() - {"num_hidden_layers"}} | {
    "layers_block_type": ["full_attention", "moe"],
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 24,
}
_BUILDERS = {
    "qwen3-moe": lambda: hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**_DECODER, **_EXPERTS)),
    "qwen3-next": lambda: hf.Qwen3NextForCausalLM(hf.Qwen3NextConfig(**_QWEN_MOE)),
    "qwen-moe": lambda: hf.Qwen3_5MoeForCausalLM(hf.Qwen3_5MoeTextConfig(**_QWEN_MOE)),
    "qwen-moe-wrapper": lambda: hf.Qwen3_5MoeForConditionalGeneration(
        hf.Qwen3_5MoeConfig(text_config=_QWEN_MOE, vision_config=_VISION | {"out_hidden_size": 32})
    ),
    "nemotron": lambda: hf.NemotronHForCausalLM(hf.NemotronHConfig(**_NEMOTRON)),
    "gpt-oss": lambda: hf.GptOssForCausalLM(hf.GptOssConfig(**_DECODER, num_local_experts=4)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER, attention_bias=True)),
    "llama-tied": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER, tie_word_embeddings=True)),
    "llama-classifier": lambda: hf.LlamaForSequenceClassification(
        hf.LlamaConfig(**_DECODER, num_labels=3)
    ),
    "gemma": lambda: hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**_DECODER)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**_GPT2, bos_token_id=1, eos_token_id=1)),
    "bert": lambda: hf.BertForSequenceClassification(hf.BertConfig(**_BERT)),
    "qwen": lambda: hf.Qwen3_5ForCausalLM(hf.Qwen3_5TextConfig(**_QWEN)),
    "qwen-bare": lambda: hf.Qwen3_5TextModel(hf.Qwen3_5TextConfig(**_QWEN)),
    "qwen-wrapper": lambda: hf.Qwen3_5ForConditionalGeneration(
        hf.Qwen3_5Config(text_config=_QWEN, vision_config=_VISION | {"out_hidden_size": 32})
    ),
}


@functools.cache
def _template(name):
    torch.manual_seed(0)
    model = _BUILDERS[name]().eval()
    for key, tensor in model.named_parameters():
        if key.endswith(".bias") or tensor.ndim == 2 or ".experts." in key:
            tensor.data.normal_(std=0.1)
        tensor.data = tensor.data.bfloat16()
    return model


def base(name):
    return copy.deepcopy(_template(name))


def deltanet_in_pytorch(monkeypatch, model_type):
    """An older transformers calls fla wherever it is installed, even on a CPU."""
    module = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    name = "torch_chunk_gated_delta_rule"
    monkeypatch.setattr(module, name, inspect.unwrap(getattr(module, name)))


def loaded_by_peft(model, folder):
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(copy.deepcopy(model), folder).eval()


def chain(**layers):
    return nn.Sequential(OrderedDict(layers)).bfloat16()


def adapt(model, folder, **config):
    """Give a copy of the model a PEFT adapter with every tensor moved, and save it."""
    torch.manual_seed(1)
    with warnings.catch_warnings(action="ignore"):
        peft = get_peft_model(
            copy.deepcopy(model), LoraConfig(**{"r": 4, "lora_alpha": 8} | config)
        )
        for name, tensor in peft.named_parameters():
            if tensor.requires_grad:
                start = 0 if "lora_" in name else tensor.data.float()
                tensor.data = start + 0.1 * torch.randn(tensor.shape, device=tensor.device)
        peft.save_pretrained(folder)
    return peft.eval()


@torch.no_grad()
def run(model, tokens=TOKENS):
    return model(input_ids=tokens, use_cache=False)[0]


def distance(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    """`change` edits the dict in place, or returns another."""
    path = folder / "adapter_model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    changed = change(tensors)
    save_file(changed if isinstance(changed, dict) else tensors, path)


def refusal(model, folder, **options):
    """The message, after checking that the model is just as it was."""

    def state():
        shape = [(n, sorted(vars(m)), len(m._forward_pre_hooks)) for n, m in model.named_modules()]
        wants_gradient = [tensor.requires_grad for tensor in model.parameters()]
        return shape, wants_gradient, digest_tensors(model.state_dict())

    before = state()
    with pytest.raises(AdapterRefused) as caught:
        install_adapter(model, folder, **options)
    assert state() == before
    return str(caught.value)
