"""Each gate passes its healthy kernel, and fails on a planted fault: one of each kind, at least."""

import pytest

from benchmarks.faults.catalogue import FAULTS
from benchmarks.faults.trial import cases_over, open_trial

pytest.importorskip("fla")
pytestmark = pytest.mark.xdist_group("faults")

# The fault, the case that should catch it, and the tensor that it should name.
CONTROLS = [
    ("GDN: dβ 0.5% too large", "parity/gdn/fla/fp32/length-1", "dbeta"),
    ("KDA: q at TF32's precision", "parity/kda/fla/fp32/length-1", "output"),
    ("attention: dk 0.5% too large", "parity/attention/flash/fp32/decoder-40", "k_proj.weight"),
    ("attention: KV head by remainder", "parity/attention/flash/fp32/under-tile", "output"),
    ("attention: SDPA takes its math back end", "parity/attention/flash/fp32/length-1", "back end"),
    ("conv: dy read as contiguous", "parity/conv/fla/fp32/non-contiguous-transposed", "dx"),
    ("conv: no dweight under the window's length", "parity/conv/fla/fp32/under-window", "dweight"),
    ("conv: boundaries ignored", "parity/conv/fla/fp32/packed", "output"),
    ("conv: dbias reads fresh memory", "parity/conv/fla/fp32/on-boundary", "dbias"),
    ("conv: PyTorch computes the backward", "parity/conv/fla/fp32/length-1", "back end"),
    ("GDN: PyTorch computes it", "parity/gdn/fla/fp32/length-1", "back end"),
    ("Mamba-3: dt rounded to FP16", "parity/mamba3/torch/fp32/under-chunk", "output"),
    ("Mamba-3: chunk size by process", "repeat/mamba3/torch/fp32/grouped-heads", "output"),
    ("attention: one ULP of dq, by call", "repeat/attention/flash/fp32/past-boundary", "dq"),
    (
        "PyTorch GDN: dv 0.5% too large, in the model",
        "parity/gradient-parity/torch/fp32/against-references",
        "in_proj_qkv.lora_B",
    ),
    ("the last position is pooled", "parity/padding/torch/fp32/padding", "padded row"),
    (
        "each micro-batch divides by its own labels",
        "parity/loss-split/torch/fp32/loss-split",
        "LoRA gradients",
    ),
    ("AdamW's default weight decay is left on", "parity/training/torch/fp32/two-steps", "update"),
    (
        "the model's conv runs packed rows together",
        "parity/packing/torch/fp32/packing",
        "packed rows",
    ),
    ("recomputing draws another dropout", "parity/recompute/torch/fp32/recompute", "gradients"),
    (
        "recomputing for a budget draws another dropout",
        "parity/recompute/torch/fp32/recompute",
        "under a budget",
    ),
    ("dropout never happens", "parity/recompute/torch/fp32/recompute", "gradients"),
    ("the prompt is trained on too", "parity/completion/torch/fp32/against-transformers", "loss"),
    (
        "every GDN back end is bound with q and k swapped",
        "parity/gradient-parity/torch/fp32/against-transformers",
        "logits",
    ),
    ("norm: dgate of one head 0.1% off", "parity/norm/fused/fp32/gated-length-1", "dgate"),
    ("norm: PyTorch computes it", "parity/norm/fused/fp32/rotated-length-1", "back end"),
    ("glu: dgate 0.1% too large", "parity/glu/fused/fp32/silu-length-1", "dgate"),
    ("fused conv: positions ignored", "parity/conv/fused/fp32/packed", "dx"),
    ("attention: packed rows run together", "parity/attention/flash/fp32/packed", "output"),
    ("LoRA: dA of one rank 0.1% off", "parity/lora/fused/fp32/few-tokens", "da"),
    (
        "joined LoRA: dx takes two layers' weights for each other's",
        "parity/lora/fused/fp32/joined",
        "dx",
    ),
    ("gated LoRA: dA of one rank 0.1% off", "parity/lora/fused/fp32/gated-non-contiguous", "da"),
    ("residual norm: dbranch 0.1% off", "parity/norm/fused/fp32/residual-length-1", "dbranch"),
    ("loss: dx of one token 0.1% off", "parity/lora/fused/fp32/loss", "dx"),
    (
        "LoRA: training packs other low halves than scoring",
        "parity/lora/fused/fp32/few-tokens",
        "output",
    ),
    (
        "every linear layer is adapted, whatever the targets",
        "parity/training/torch/fp32/lora-layers",
        "q_proj",
    ),
    ("rsLoRA is scaled as plain LoRA", "parity/training/torch/fp32/lora-layers", "down_proj"),
    ("the heads' biases decay", "parity/training/torch/fp32/two-steps", "update"),
    ("clipping is left on", "parity/training/torch/fp32/two-steps", "gradients"),
    (
        "PyTorch GDN: dv 0.5% too large, far from the one target",
        "parity/gradient-parity/torch/fp32/against-transformers-all-linear",
        "in_proj_qkv.lora_B",
    ),
    (
        "the turns between answers are trained on too",
        "parity/completion/torch/fp32/against-transformers",
        "loss",
    ),
    (
        "a prompt's padding goes into its states",
        "parity/decoding/torch/fp32/cached-steps",
        "a prompt of 67",
    ),
    ("a new token's position is one behind", "parity/decoding/torch/fp32/cached-steps", "logits"),
    ("routing: a tie goes to the last expert", "parity/routing/torch/fp32/all-tied", "chosen"),
    ("routing: dlogits 0.1% too large", "parity/routing/torch/fp32/softmax", "dlogits"),
    ("experts: weights rounded to BF16", "parity/experts/fused/fp32/one-token", "output"),
    ("experts: PyTorch's loop computes them", "parity/experts/fused/fp32/one-token", "back end"),
    ("experts: summed in any order", "repeat/experts/fused/fp32/lora", "output"),
    ("SSD: dB of one head 0.5% off", "parity/ssd/fla/fp32/length-1", "dB"),
    ("SSD: group by remainder", "parity/ssd/torch/fp32/grouped-heads", "output"),
    ("gated norm: one group for all channels", "parity/gated_norm/fla/fp32/two-groups", "output"),
    ("short conv: boundaries ignored", "parity/gated_conv/fla/fp32/packed", "output"),
    ("window: one token too wide", "parity/attention/flash/fp32/window-one-short", "output"),
    ("latent: scaled by the values' size", "parity/attention/flash/fp32/narrow-values", "output"),
    ("cap: left out of the backward", "parity/capped_attention/fused/fp32/mild-scores", "dq"),
    ("sparse: a tie goes to the last block", "parity/sparse_attention/torch/fp32/ties", "output"),
    (
        "the router is bound without its bias",
        "parity/choices/torch/fp32/against-transformers",
        "mlp",
    ),
    (
        "the mixer reads out_proj's weight, and skips its LoRA",
        "parity/training/torch/fp32/lora-layers",
        "out_proj",
    ),
    ("a step sees past its window", "parity/decoding/torch/fp32/cached-steps", "a prompt of 67"),
    (
        "generic: the conv's backward 0.5% too large",
        "parity/gradient-parity/torch/fp32/finite-differences",
        "layers.1",
    ),
    (
        "generic: the conv's backward underflows in FP16",
        "parity/gradient-parity/torch/fp32/against-float64",
        "in_proj",
    ),
    ("the indexer reads the neighbouring row", "parity/packing/torch/fp32/leak", "logits of row"),
    ("the indexer is wrong in a cached step", "parity/choices/torch/fp32/cached-steps", "logits"),
    ("a head is left out", "parity/save-load/torch/fp32/save-load", "adapter"),
    ("micro-batches summed in any order", "repeat/training/torch/fp32/three-steps", "lora_A"),
]


@pytest.fixture(scope="module")
def trial():
    with open_trial() as opened:
        yield opened


@pytest.mark.parametrize(("fault", "case", "tensor"), CONTROLS, ids=[row[0] for row in CONTROLS])
def test_the_case_passes_healthy_and_names_the_tensor_when_faulty(trial, fault, case, tensor):
    [job] = [job for job in cases_over(fault) if job.name == case]
    healthy, faulty = trial.run(None, job)[0], trial.run(fault, job)[0]
    assert (healthy.status, healthy.obstacle) == ("pass", "")
    assert (faulty.status, faulty.obstacle) == ("fail", "")
    assert any(tensor in figure.tensor for figure in faulty.report.failures)
    assert bool(healthy.launches.counts) == (job.variant.backend in ("fla", "fused"))


def test_every_kind_of_fault_has_a_control():
    assert {FAULTS[row[0]].kind for row in CONTROLS} == {fault.kind for fault in FAULTS.values()}
