"""QLoRA adapters, from PEFT and from harness. No score passes for the other base."""

from pathlib import Path

import peft
import pytest
import torch
import transformers as hf

from harness import install_adapter
from harness.adapters.folder import read_adapter
from harness.adapters.guard import ModelChanged
from harness.errors import AdapterRefused, UsageError
from harness.evaluation.loading import fit_vocabulary
from harness.gates.model.setup import BOUNDS
from harness.identity.adapter import Note, read_note
from harness.kernels.packages import pytorch_alone
from harness.models.heads import NextToken
from harness.models.loading import load_base
from harness.models.placement import unquantized
from harness.models.quantization import SENSITIVE
from harness.training.lora import add_lora, save_adapter, trainable
from tests.evaluation.bench import harness, results
from tests.models.checkpoints import store, write_checkpoint
from tests.models.in_nf4 import DEVICES, ours, save_quantized, theirs


@pytest.fixture(autouse=True)
def tensors(tmp_path, monkeypatch):
    """All in BF16, as transformers would load them."""
    monkeypatch.chdir(tmp_path)
    drawn = write_checkpoint(Path("base"), "qwen")
    drawn = {name: (x / 2 if x.ndim > 1 else x).bfloat16() for name, x in drawn.items()}
    store(Path("base"), drawn, 1)
    return drawn


def whole(device="cpu"):
    return hf.AutoModelForCausalLM.from_pretrained("base", dtype=torch.bfloat16).to(device)


@torch.no_grad()
def logits(model):
    with pytorch_alone():
        tokens = torch.arange(3, 43, device=model.device)[None]
        return model(input_ids=tokens, use_cache=False).logits.float()


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def train_with_peft(base):
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config).eval()
    for name, tensor in model.named_parameters():
        if "lora_B" in name:
            tensor.data.copy_(0.1 * torch.randn(tensor.shape))
    model.save_pretrained("adapter")
    return model


def train_here(base):
    identity = base.identify()
    skipped = unquantized(base.backbone, SENSITIVE) if "nf4" in identity else None
    model = add_lora(base, NextToken.on(base.model), rank=2, alpha=2)
    for tensor in trainable(model).values():
        tensor.data.normal_(0, 0.1)
    save_adapter(model, Path("adapter"), Note(base=identity, root=base.root, skip_modules=skipped))
    return identity


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("twice", [False, True])
def test_the_logits_are_those_of_peft_on_bitsandbytes(device, twice):
    expected = logits(train_with_peft(theirs("base", device, bnb_4bit_use_double_quant=twice)))
    model, other = theirs("base", device, bnb_4bit_use_double_quant=twice), whole(device)
    installed = install_adapter(model, "adapter")
    assert "NF4 weights" in installed.arithmetic
    assert install_adapter(other, "adapter").nf4 is None
    assert distance(logits(model), expected) < BOUNDS["bf16"].logits
    assert distance(logits(other), expected) > BOUNDS["bf16"].logits

    quantized = install_adapter(here := whole(device), "adapter", base_format="nf4")
    assert (quantized.nf4 == installed.nf4, logits(here).equal(logits(model))) == (not twice,) * 2


def test_an_adapter_of_ours_takes_the_base_that_trained_it_however_that_was_loaded():
    trained = train_here(ours(Path("base")))
    skipped = read_note(Path("adapter")).skip_modules
    assert skipped == ["in_proj_a", "in_proj_b"]
    for model, options in ((theirs("base", "cpu", skipped), {}), (whole(), {"base_format": "nf4"})):
        installed = install_adapter(model, "adapter", **options)
        assert (installed.nf4, installed.details["trained_on"]) == (trained["nf4"], "nf4")
    with pytest.raises(AdapterRefused, match="another base"):
        install_adapter(theirs("base"), "adapter")


def test_the_bf16_base_must_be_asked_for_and_be_the_one_that_was_quantised(tensors):
    train_here(ours(Path("base")))
    with pytest.raises(AdapterRefused, match="trained on its base in NF4, and this one is in BF16"):
        install_adapter(whole(), "adapter")
    identities = set()
    for base_format in ("nf4", "bf16"):
        installed = install_adapter(whole(), "adapter", base_format=base_format)
        provenance = dict.fromkeys(("base", "config", "runtime", "sources"), {})  # noqa: RUF024
        identities.add(installed.identities({"all": []}, **provenance)["all"])
        assert installed.details["base_recognised_by"] == "digest"
    assert len(identities) == 2

    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = 3
    store(Path("base"), tensors, 1)
    for base_format in ("nf4", "bf16"):
        with pytest.raises(AdapterRefused, match="another base"):
            install_adapter(whole(), "adapter", base_format=base_format)


@pytest.mark.parametrize(
    ("load", "options", "words"),
    [
        (theirs, {}, "trained on its base in BF16, and this one is in NF4"),
        (lambda _: whole(), {"base_format": "nf4"}, "trained on its base in BF16"),
        (theirs, {"base_format": "bf16"}, "BF16 was asked for, and this base is in NF4"),
        (lambda name: theirs(name, bnb_4bit_quant_type="fp4"), {}, "matrices are quantised"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(load, options, words):
    train_here(load_base(Path("base"), head=True))
    model = load("base")

    def parts():
        return [*map(type, model.modules()), *map(id, model.parameters())]

    before = parts()
    with pytest.raises(AdapterRefused, match=words):
        install_adapter(model, "adapter", **options)
    assert parts() == before


def test_other_arithmetics_and_formats_are_refused_and_a_changed_code_is_seen():
    train_with_peft(whole())
    with pytest.raises(AdapterRefused, match="native arithmetic and no merged"):
        install_adapter(theirs("base"), "adapter", arithmetic="merged")
    with pytest.raises(UsageError, match="nf4 or bf16"):
        install_adapter(whole(), "adapter", base_format="int8")
    installed = install_adapter(model := theirs("base"), "adapter")
    installed.guard.verify()
    model.model.layers[0].mlp.up_proj.weight.source.packed[0, 0] ^= 1
    with pytest.raises(ModelChanged, match="up_proj"):
        installed.guard.verify()


def test_a_base_of_the_same_name_is_not_taken_for_the_source_of_a_checkpoint_in_nf4():
    save_quantized(Path("base"), saved := Path("elsewhere/base"))
    train_with_peft(hf.AutoModelForCausalLM.from_pretrained(saved))
    with pytest.raises(AdapterRefused, match="If one was quantised from the other"):
        install_adapter(whole(), "adapter")


@pytest.mark.parametrize("device", DEVICES)
def test_tokens_that_were_added_for_training_are_added_beside_nf4_too(device):
    grown = whole()
    grown.resize_token_embeddings(270)
    train_with_peft(grown)
    model = ours(Path("base"), device).model
    assert fit_vocabulary(model, read_adapter(Path("adapter")))["vocabulary"]["trained"] == 270
    install_adapter(model, "adapter")
    assert model.get_input_embeddings().weight.cpu().equal(grown.get_input_embeddings().weight)


@pytest.mark.slow
@pytest.mark.usefixtures("isolated")
def test_the_command_scores_anothers_adapter_on_each_base_under_its_own_identity(capsys):
    save_quantized(Path("base"), Path("saved"))
    train_with_peft(theirs("base"))
    Path("rows.csv").write_text("text,label\nab,yes\nbab,no\nxyz,no\n")
    found = {}
    for name, flags in {
        "bf16": ["--base=base"],
        "nf4": ["--base=base", "--base-format=nf4"],
        "saved": ["--base=saved", "--base-name=base"],
    }.items():
        assert harness("evaluate", "--adapter=adapter", "--data=rows.csv", *flags).code == 0
        assert ("ran on the base in NF4" in capsys.readouterr().out) == (name != "bf16")
        found[name] = results()
    assert found["saved"]["logits"] == found["nf4"]["logits"] != found["bf16"]["logits"]
    assert found["saved"]["base"]["nf4"] == found["nf4"]["base"]["nf4"]
    assert len({one["scores"]["label"]["identity"] for one in found.values()}) == 3
    assert found["saved"]["install"]["base_recognised_by"] == "assertion"
    flags = ["--adapter=adapter", "--data=rows.csv", "--base=saved"]
    for more, words in (([], "--base-name base"), (["--base-format=bf16"], "has no BF16 weights")):
        assert harness("evaluate", *flags, *more).code
        assert words in capsys.readouterr().err
