"""Cached greedy decoding, against transformers' `generate`."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaModel

from harness.errors import GateFailed, HarnessError
from harness.evaluation.config import Evaluate
from harness.evaluation.decoding import decode
from harness.evaluation.scorers.interface import Adapted
from harness.gates.ungated_base import gate_decoding
from harness.kernels.cache import Cache
from harness.kernels.packages import pytorch_alone
from harness.models.families import family_of
from harness.models.loading import load_base
from tests.models.checkpoints import edit_config, write_checkpoint
from tests.models.published import write_published

_draw = random.Random(0)
PROMPTS = [_draw.choices(range(3, 260), k=length) for length in (9, 1, 120, 2, 65, 3, 30)]


def in_fp32(folder, name):
    write_checkpoint(folder, name)
    return load_base(folder, head=True).place("cpu", "fp32").model


def decoded(model, prompts=PROMPTS, *, batch=4, stops=(), max_new_tokens=12, **options):
    family, adapted = family_of(model), Adapted(model, None, Evaluate(batch=batch), "cpu")
    with family.bind(family.backends("torch", "cpu", "fp32"), "cpu"):
        return decode(adapted, prompts, stops=stops, max_new_tokens=max_new_tokens, **options)


def generated(folder, prompt, stops, most):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    options = {"do_sample": False, "max_new_tokens": most, "pad_token_id": 0}
    options["eos_token_id"] = stops or None
    tokens = torch.tensor([prompt])
    with pytorch_alone():
        written = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    return written[0, len(prompt) :].tolist()


@pytest.mark.parametrize("name", ["qwen", "llama", "gpt2", "granite"])
@pytest.mark.slow
def test_it_writes_what_generate_does(tmp_path, name):
    model = in_fp32(tmp_path, name)
    endless = decoded(model)
    # Some rows stop early, so the batch shrinks while the rest go on.
    stops = [endless[row][place] for row, place in ((0, 3), (1, 0), (3, 5))]
    found = decoded(model, stops=stops)
    assert found == [generated(tmp_path, prompt, stops, 12) for prompt in PROMPTS]
    assert len({len(tokens) for tokens in found}) > 1


@pytest.mark.parametrize(
    ("preset", "generic"),
    [
        *((name, False) for name in ("kimi-linear-48b-a3b", "granite-4.0-h-tiny", "lfm2-1.2b")),
        *((name, False) for name in ("gemma-2-2b", "mistral-7b", "qwen4")),
        ("falcon-h1-3b", True),
    ],
)
@pytest.mark.slow
def test_a_family_writes_what_generate_does_past_its_window(tmp_path, preset, generic):
    write_published(tmp_path, preset)
    model = load_base(tmp_path, head=True, generic=generic).place("cpu", "fp32").model
    prompts = [PROMPTS[0], PROMPTS[1], PROMPTS[6]]
    assert decoded(model, prompts) == [generated(tmp_path, one, [], 12) for one in prompts]


def test_the_caller_can_end_a_row(tmp_path):
    model = in_fp32(tmp_path, "llama")
    found = decoded(model, goes_on=lambda index, written: len(written) <= index)
    assert found == [tokens[: index + 1] for index, tokens in enumerate(decoded(model))]


def test_a_row_ends_at_the_last_position_of_the_base(tmp_path):
    write_checkpoint(tmp_path, "llama")
    edit_config(tmp_path, max_position_embeddings=124)
    model = load_base(tmp_path, head=True).place("cpu", "fp32").model
    assert [len(tokens) for tokens in decoded(model, batch=8)] == [12, 12, 4, 12, 12, 12, 12]


def test_logits_that_are_not_finite_give_no_text(tmp_path):
    model = in_fp32(tmp_path, "granite")
    model.get_input_embeddings().weight[2] = torch.nan
    with pytest.raises(HarnessError, match="after prompt 2 are not finite"):
        decoded(model, [[7, 8, 9, 10], [5, 2]])


def test_a_model_that_passes_no_cache_on_is_refused():
    with pytest.raises(HarnessError, match="does not pass a cache on"):
        Cache([3], "cpu").end_prompts()


@pytest.mark.slow
def test_an_ungated_base_that_ignores_its_positions_is_refused(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "llama")
    gate_decoding(tmp_path)
    forward = LlamaModel.forward
    monkeypatch.setattr(
        LlamaModel, "forward", lambda self, position_ids=None, **given: forward(self, **given)
    )
    with pytest.raises(GateFailed, match="cannot decode with this base, a llama"):
        gate_decoding(tmp_path)
