"""What each family's published checkpoint looks like: values of its config.json, and tensor names.

The names of Qwen3.5-MoE, Qwen3-Next, Kimi Linear, LFM2, Gemma 3 and OLMo hybrid are from listings
of real shards. Gemma 2's are transformers' own, as are all of Qwen4's facts, for it has no
published dense checkpoint. The rest are from the mappings of other programs' loaders.
"""

import json
import re
from dataclasses import dataclass, field

import torch
import transformers as hf
from safetensors.torch import load_file

from tests.models.checkpoints import byte_tokenizer, store


@dataclass(frozen=True)
class Published:
    architecture: str
    config: dict
    small: dict
    """In place of the published sizes."""
    in_layers: str
    """Names inside a layer, without `.weight`. `{a,b}` stands for each of the two."""
    outside: str = "lm_head model.{embed_tokens,norm}"
    layers: str = "model.layers"
    fp32: tuple = ()
    saved_otherwise: dict = field(default_factory=dict)
    """Patterns of names that transformers saves in another way, and their published form."""
    wrapper: dict = field(default_factory=dict)
    """The config around the text model's."""

    def names(self):
        inside = (f"{self.layers}.N.{name}" for name in _expand(self.in_layers))
        return {*inside, *_expand(self.outside)}

    def stored_config(self, *, small):
        text = self.config | (_SMALL | self.small if small else {})
        whole = self.wrapper | {"text_config": text} if self.wrapper else text
        return whole | {"architectures": [self.architecture]}


def _expand(names):
    for name in names.split():
        if choice := re.search(r"\{(.*?)\}", name):
            each = (name.replace(choice[0], part, 1) for part in choice[1].split(","))
            yield from _expand(" ".join(each))
        else:
            yield name


def _heads(hidden, heads, key_heads, size=None):
    values = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    return values | ({"head_dim": size} if size else {})


def _linear(keys, values, key_size, value_size):
    names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    sizes = (keys, values, key_size, value_size)
    return {f"linear_{name}": size for name, size in zip(names, sizes, strict=True)}


def _experts(count, top_k, size):
    return {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": size}


_SMALL = _heads(32, 4, 2, 16) | {"vocab_size": 264, "intermediate_size": 48, "num_hidden_layers": 2}
_SMALL |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
_BOTH = {"layer_types": ["linear_attention", "full_attention"]}
_SMALL_QWEN = _linear(2, 4, 16, 16) | _experts(6, 2, 16) | {"shared_expert_intermediate_size": 16}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_NORMS = "{input,post_attention}_layernorm"
_ATTENTION, _MLP = "self_attn.{q,k,v,o}_proj", "mlp.{gate,up,down}_proj"
_QWEN = f"{_NORMS} {_ATTENTION} self_attn.{{q,k}}_norm"
_SHARED = "mlp.{gate,shared_expert_gate} mlp.shared_expert.{gate,up,down}_proj"
_DELTA_NET = "linear_attn.{A_log,dt_bias,conv1d,norm,out_proj}"
_MAMBA = "{A_log,D,dt_bias,conv1d,conv1d.bias,in_proj,norm,out_proj}"
_GEMMA = f"{_NORMS} {{pre,post}}_feedforward_layernorm {_ATTENTION} {_MLP}"

PUBLISHED = {
    "qwen3.5-35b-a3b": Published(
        "Qwen3_5MoeForConditionalGeneration",
        {"model_type": "qwen3_5_moe_text"}
        | _heads(2048, 16, 2, 256)
        | _linear(16, 32, 128, 128)
        | _experts(256, 8, 512),
        _SMALL_QWEN | _BOTH,
        f"{_QWEN} {_SHARED} mlp.experts.{{gate_up,down}}_proj {_DELTA_NET} "
        "linear_attn.in_proj_{a,b,qkv,z}",
        "lm_head model.language_model.{embed_tokens,norm}",
        "model.language_model.layers",
        fp32=("A_log", "linear_attn.norm.weight"),
        wrapper={"model_type": "qwen3_5_moe", "tie_word_embeddings": False}
        | {"vision_config": _VISION | {"out_hidden_size": 32}},
    ),
    "qwen3-next-80b-a3b": Published(
        "Qwen3NextForCausalLM",
        {"model_type": "qwen3_next", "full_attention_interval": 4, "partial_rotary_factor": 0.25}
        | _heads(2048, 16, 2, 256)
        | _linear(16, 32, 128, 128)
        | _experts(512, 10, 512),
        _SMALL_QWEN | {"full_attention_interval": 2},
        f"{_QWEN} {_SHARED} mlp.experts.N.{{gate,up,down}}_proj {_DELTA_NET} "
        "linear_attn.in_proj_{ba,qkvz}",
    ),
    "qwen3-30b-a3b": Published(
        "Qwen3MoeForCausalLM",
        {"model_type": "qwen3_moe", "norm_topk_prob": True, "mlp_only_layers": []}
        | _heads(2048, 32, 4, 128)
        | _experts(128, 8, 768),
        _experts(6, 2, 16),
        f"{_QWEN} mlp.gate mlp.experts.N.{{gate,up,down}}_proj",
    ),
    "kimi-linear-48b-a3b": Published(
        "KimiLinearForCausalLM",
        {
            "model_type": "kimi_linear",
            "auto_map": {"AutoModelForCausalLM": "modeling_kimi.KimiLinearForCausalLM"},
            **_heads(2304, 32, 32, 72),
            "linear_attn_config": {"num_heads": 32, "head_dim": 128, "short_conv_kernel_size": 4},
            **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
            **{"num_experts": 256, "num_experts_per_token": 8, "moe_intermediate_size": 1024},
            **{"num_expert_group": 1, "topk_group": 1, "routed_scaling_factor": 2.446},
            **{"first_k_dense_replace": 1, "num_shared_experts": 1, "moe_renormalize": True},
        },
        {
            "num_key_value_heads": 4,
            "linear_attn_config": {"num_heads": 2, "head_dim": 16}
            | {"kda_layers": [1], "full_attn_layers": [2]},
            **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "kv_lora_rank": 16},
            **{"num_experts": 6, "num_experts_per_token": 2, "moe_intermediate_size": 16},
        },
        f"{_NORMS} {_ATTENTION} {_MLP} self_attn.{{A_log,dt_bias,o_norm,kv_a_layernorm}} "
        "self_attn.{b,f_a,f_b,g_a,g_b,kv_b}_proj self_attn.{q,k,v}_conv1d "
        "self_attn.kv_a_proj_with_mqa block_sparse_moe.{gate,gate.e_score_correction_bias} "
        "block_sparse_moe.experts.N.w{1,2,3} block_sparse_moe.shared_experts.{gate,up,down}_proj",
        fp32=("A_log", "dt_bias"),
        saved_otherwise={r"block_sparse_moe\.(gate|up|down)_proj": r"mlp.\1_proj"},
    ),
    "granite-4.0-h-tiny": Published(
        "GraniteMoeHybridForCausalLM",
        {
            "model_type": "granitemoehybrid",
            **_heads(1536, 12, 4),
            **{"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
            **{"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1},
            **{"num_local_experts": 64, "num_experts_per_tok": 6, "intermediate_size": 512},
            **{"attention_multiplier": 0.0078125, "embedding_multiplier": 12, "logits_scaling": 6},
            **{"residual_multiplier": 0.22, "position_embedding_type": "nope"},
            **{"tie_word_embeddings": True, "max_position_embeddings": 131072},
        },
        {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "num_local_experts": 9}
        | {"shared_intermediate_size": 16, "mamba_chunk_size": 16},
        f"{_NORMS} {_ATTENTION} mamba.{_MAMBA} block_sparse_moe.router.layer "
        "{block_sparse_moe,shared_mlp}.{input,output}_linear",
        "model.{embed_tokens,norm}",
    ),
    "nemotron-3-nano-30b-a3b": Published(
        "NemotronHForCausalLM",
        {
            "model_type": "nemotron_h",
            "auto_map": {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"},
            **_heads(2688, 32, 2, 128),
            "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
            **{"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8},
            **{"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856},
            **{"routed_scaling_factor": 2.5, "mlp_hidden_act": "relu2"},
            "max_position_embeddings": 262144,
        },
        {"hybrid_override_pattern": "ME*", "num_hidden_layers": 3, "chunk_size": 16}
        | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2}
        | {"n_routed_experts": 9, "moe_intermediate_size": 16}
        | {"moe_shared_expert_intermediate_size": 16},
        f"norm mixer.{_MAMBA} mixer.{{q,k,v,o}}_proj mixer.{{gate,gate.e_score_correction_bias}} "
        "mixer.{experts.N,shared_experts}.{up,down}_proj",
        "lm_head backbone.{embeddings,norm_f}",
        "backbone.layers",
        fp32=("A_log", ".D", "e_score_correction_bias"),
    ),
    "falcon-h1-3b": Published(
        "FalconH1ForCausalLM",
        {
            "model_type": "falcon_h1",
            **_heads(2560, 10, 2, 128),
            **{"mamba_d_ssm": 4096, "mamba_n_heads": 32, "mamba_d_head": 128, "mamba_d_state": 256},
            **{"mamba_n_groups": 1, "mamba_rms_norm": True, "mamba_norm_before_gate": False},
            **{"lm_head_multiplier": 0.015625, "ssm_in_multiplier": 0.5},
            "ssm_multipliers": [2**-1.5, 0.25, 2**-2.5, 0.5, 2**-1.5],
        },
        {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8}
        | {"mamba_chunk_size": 16},
        f"{{input,pre_ff}}_layernorm {_ATTENTION} mamba.{_MAMBA} "
        "feed_forward.{gate,up,down}_proj",
        "lm_head model.{embed_tokens,final_layernorm}",
    ),
    "lfm2-1.2b": Published(
        "Lfm2ForCausalLM",
        {"model_type": "lfm2", "conv_L_cache": 3, "conv_bias": False, "block_ff_dim": 12288}
        | {"num_hidden_layers": 16, "full_attn_idxs": [2, 5, 8, 10, 12, 14]}
        | _heads(2048, 32, 8),
        {"full_attn_idxs": [1], "block_ff_dim": 48},
        "{operator,ffn}_norm conv.{conv,in_proj,out_proj} feed_forward.w{1,2,3} "
        "self_attn.{q,k,v,out}_proj self_attn.{q,k}_layernorm",
        "model.{embed_tokens,embedding_norm}",
    ),
    "gemma-2-2b": Published(
        "Gemma2ForCausalLM",
        {"model_type": "gemma2", "sliding_window": 4096, "query_pre_attn_scalar": 256}
        | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
        | _heads(2304, 8, 4, 256),
        {"sliding_window": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
        _GEMMA,
        "model.{embed_tokens,norm}",
    ),
    "gemma-3-4b": Published(
        "Gemma3ForConditionalGeneration",
        # It leaves the heads to transformers' defaults.
        {"model_type": "gemma3_text", "hidden_size": 2560, "sliding_window": 1024}
        | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
        {"sliding_window": 8, "sliding_window_pattern": 2},
        f"{_GEMMA} self_attn.{{q,k}}_norm",
        "language_model.model.{embed_tokens,norm}",
        "language_model.model.layers",
        wrapper={"model_type": "gemma3", "mm_tokens_per_image": 4}
        | {
            "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
            | {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
            | {"vision_use_head": False}
        },
    ),
    "mistral-7b": Published(
        "MistralForCausalLM",
        {"model_type": "mistral", "sliding_window": 4096} | _heads(4096, 32, 8),
        {"sliding_window": 8},
        f"{_NORMS} {_ATTENTION} {_MLP}",
    ),
    "olmo-hybrid-7b": Published(
        "OlmoHybridForCausalLM",
        {"model_type": "olmo_hybrid", "linear_allow_neg_eigval": True, "rope_parameters": None}
        | _heads(3840, 30, 30)
        | _linear(30, 30, 96, 192),
        _linear(2, 2, 12, 24) | _BOTH,
        f"{_QWEN} {_MLP} post_feedforward_layernorm linear_attn.{{A_log,dt_bias,o_norm}} "
        "linear_attn.{q,k,v,a,b,g,o}_proj linear_attn.{q,k,v}_conv1d",
        saved_otherwise={r"\.attention_layer_norm": ".input_layernorm"}
        | {r"\.feedforward_layer_norm": ".post_attention_layernorm"},
    ),
    "qwen4": Published(
        "Qwen4ForCausalLM",
        {"model_type": "qwen4_text"},
        _linear(2, 4, 16, 16) | _BOTH | {"hc_lowrank": 8, "indexer_budget": 8}
        | {"indexer_head_dim": 16},
        f"{_ATTENTION} {_MLP} self_attn.{{q,k}}_norm {_DELTA_NET} "
        "linear_attn.in_proj_{a,b,qkv,z} "
        "self_attn.indexer.{index_qk_proj,q_layernorm,k_layernorm} {attn,mlp}_hyper_connection."
        "{hc_norm,input_mix_weight_down,input_mix_weight_up,block_inject_weight}",
        "lm_head model.embed_tokens "
        "model.hyper_connection_mixer.{hc_norm,input_mix_weight_down,input_mix_weight_up}",
    ),
}  # fmt: skip


def write_config(folder, preset, *, small, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    config = PUBLISHED[preset].stored_config(small=small) | changes
    (folder / "config.json").write_text(json.dumps(config))


def write_published(folder, preset, **changes):
    """A small random model that transformers saved, in the published layout. Gives its tensors."""
    published = PUBLISHED[preset]
    write_config(folder, preset, small=True, **changes)
    torch.manual_seed(0)
    model = getattr(hf, published.architecture)(hf.AutoConfig.from_pretrained(folder))
    for name, tensor in model.state_dict().items():
        is_matrix = tensor.ndim > 1 and "A_log" not in name
        tensor.copy_(0.2 * torch.randn(tensor.shape) + (0 if is_matrix else tensor.clamp(-1, 1)))
    # Qwen3.5-MoE alone is published with its experts stacked, as transformers holds them.
    model.save_pretrained(
        folder, save_original_format="experts.{gate_up" not in published.in_layers
    )
    tensors = {
        name: tensor if name.endswith(published.fp32) else tensor.bfloat16()
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    for pattern, name in published.saved_otherwise.items():
        tensors = {re.sub(pattern, name, key): tensor for key, tensor in tensors.items()}
    store(folder, tensors, shards=2)
    write_config(folder, preset, small=True, **changes)
    byte_tokenizer().save_pretrained(folder)
    return tensors
