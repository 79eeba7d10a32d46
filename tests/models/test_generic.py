"""The generic family, and the faults of transformers' code that the bound families avoid."""

from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearForgetGate

from harness.errors import NotRun, UsageError
from harness.kernels.experts import is_experts
from harness.kernels.packages import pytorch_alone, qwen_module
from harness.models.families import family_of, name_family
from harness.models.heads import Heads, ModelWithHead, NextToken
from harness.models.loading import load_base, read_text_config
from harness.training.lora import add_lora, trainable
from tests.adapters.zoo import distance
from tests.models.checkpoints import store, write_checkpoint
from tests.models.published import write_published


def write_default_config(folder, kind):
    getattr(hf, CONFIG_MAPPING_NAMES[kind])().save_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mamba2", "bamba", "opt", "deepseek_v3", "gpt_neox"])
def test_a_full_sized_config_gives_a_small_proxy_that_remembers_its_family(tmp_path, kind):
    pytest.importorskip("fla")  # it has a `mamba2` of its own, which must not be taken
    write_default_config(tmp_path, kind)
    config = read_text_config(tmp_path, remote_code=False, generic=True)
    family = family_of(tmp_path, generic=True)
    family.write_proxy(tmp_path, config, tmp_path / "proxy", "cpu", 0, remote_code=False)
    base = load_base(tmp_path / "proxy")
    assert base.family == family != family_of(tmp_path)
    assert type(base.model).__module__.startswith("transformers.")
    assert base.model.num_parameters() < 30_000_000


@pytest.mark.parametrize(
    ("kind", "message"), [("mamba2", "family: generic"), ("bert", "no causal")]
)
def test_it_is_never_chosen_in_silence_and_takes_no_encoder(tmp_path, kind, message):
    write_default_config(tmp_path, kind)
    with pytest.raises(UsageError, match=message):
        read_text_config(tmp_path, remote_code=False, generic=kind == "bert")


def test_mamba2_runs_in_bf16_with_its_fp32_norms_and_residual_stream(tmp_path):
    sizes = {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8}
    config = hf.Mamba2Config(**sizes, vocab_size=64, num_hidden_layers=2, chunk_size=8)
    torch.manual_seed(0)
    theirs = hf.Mamba2ForCausalLM(config).bfloat16().eval()
    config.save_pretrained(tmp_path)
    tensors = theirs.state_dict().items()
    store(tmp_path, {k: x.float() if "norm" in k else x.clone() for k, x in tensors}, shards=1)
    base, tokens = (
        load_base(tmp_path, head=True, generic=True).place("cpu", "bf16"),
        torch.arange(9),
    )
    with pytorch_alone():
        found = ModelWithHead(base.backbone, NextToken.on(base.model))(tokens[None], tokens)
        assert distance(found["completion"], theirs(tokens[None]).logits[0].detach()) < 0.03


def test_a_receipt_calls_a_model_that_no_family_takes_generic():
    configs = (hf.Lfm2MoeConfig(layer_types=["conv"] * 32), hf.LlamaConfig(), hf.BertConfig())
    names = [name_family(SimpleNamespace(config=config)) for config in configs]
    assert names == ["generic", "decoder", "other"]


def test_a_kind_of_layer_that_comes_late_is_in_the_proxy_too(tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = hf.DeepseekV3Config(
        **sizes, num_hidden_layers=10, first_k_dense_replace=9, n_routed_experts=16
    )
    family = family_of(config, generic=True)
    family.write_proxy(tmp_path, config, tmp_path, "cpu", 0, remote_code=False)
    assert any(map(is_experts, load_base(tmp_path).model.modules()))


def test_gpt_neox_is_a_decoder(tmp_path):
    hf.GPTNeoXConfig().save_pretrained(tmp_path)
    assert read_text_config(tmp_path, remote_code=False).model_type == "gpt_neox"


def test_a_layer_whose_weight_is_read_directly_is_no_target(tmp_path, monkeypatch):
    def fused(mlp, x):
        return torch.nn.functional.linear(mlp.gate_proj(x) * mlp.up_proj(x), mlp.down_proj.weight)

    write_checkpoint(tmp_path, "llama")
    base = load_base(tmp_path, generic=True)
    assert "down_proj" in base.family.lora_targets(base.backbone)
    monkeypatch.setattr(type(base.backbone.layers[0].mlp), "forward", fused)
    assert {"up_proj", "down_proj"} & {*base.family.lora_targets(base.backbone)} == {"up_proj"}


def test_unbound_code_reaches_neither_a_package_nor_a_triton_kernel():
    kernel = pytest.importorskip("fla.ops.utils.cumsum").chunk_local_cumsum_scalar_kernel
    while not hasattr(kernel, "configs"):  # down to its autotuner
        kernel = kernel.fn
    wrapper = qwen_module().torch_chunk_gated_delta_rule
    with pytorch_alone():
        assert qwen_module().torch_chunk_gated_delta_rule.__globals__ is vars(qwen_module())
        with pytest.raises(NotRun, match="chunk_local_cumsum_scalar_kernel, which no gate"):
            kernel[(1,)]()
    assert qwen_module().torch_chunk_gated_delta_rule is wrapper


def test_kimis_forget_gate_has_a_nan_gradient_in_transformers_and_not_when_bound(tmp_path):
    gate = KimiLinearForgetGate(hf.KimiLinearConfig(hidden_size=4, linear_num_heads=1))
    gate.A_log.data.zero_()
    gate.dt_bias.data.fill_(90.0)
    x = torch.zeros(1, 1, 4, requires_grad=True)
    assert torch.autograd.grad(gate(x).sum(), x)[0].isnan().all()

    write_published(tmp_path, "kimi-linear-48b-a3b")
    base = load_base(tmp_path).place("cpu", "fp32")
    base.backbone.layers[0].self_attn.forget_gate.dt_bias.fill_(95.0)
    model = add_lora(base, Heads.on(base.model, {"a": 2}), rank=2, alpha=2)
    with base.family.bind(base.family.backends("torch", "cpu", "fp32"), "cpu"):
        logits = model(torch.arange(3, 9)[None], torch.tensor([5]))["a"]
    gradients = torch.autograd.grad(logits[0, 0], list(trainable(model).values()))
    assert all(gradient.isfinite().all() for gradient in gradients)
