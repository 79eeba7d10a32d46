"""A base under FSDP2, on four gloo ranks and on one rank of either kind."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from harness.data.rows import Row
from harness.identity.weights import digest_tensors
from harness.kernels.nf4 import bitsandbytes
from harness.models.distributed import ALONE, Team, joined
from harness.models.fsdp import sharing
from harness.models.heads import NextToken
from harness.models.loading import load_base
from harness.models.quantization import SENSITIVE
from harness.training.lora import add_lora, trainable
from harness.training.recompute import set_recomputing
from harness.training.step import loss_and_gradient
from tests.evaluation.bench import torch_settings_kept
from tests.models.in_nf4 import DEVICES, ours
from tests.models.published import write_published
from tests.pipeline.forked import free_port

pytestmark = pytest.mark.slow
SETTINGS = [(None, "bf16"), (None, "fp32"), (SENSITIVE, "bf16")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its experts are stored one by one, and most of its tensors do not divide by four."""
    folder = tmp_path_factory.mktemp("sharded")
    sizes = {"num_hidden_layers": 16, "moe_intermediate_size": 158, "vocab_size": 263}
    write_published(folder, "qwen3-next-80b-a3b", **sizes)
    return folder


def outcome(base, precision, device="cpu", team=ALONE):
    """Five micro-batches leave three ranks idle, and each rank recomputes in its own way."""
    torch.set_num_threads(1)
    identity = base.identify(device)
    base.place(device, precision)
    torch.manual_seed(0)
    model = add_lora(base, NextToken.on(base.model), rank=2, alpha=2)
    for tensor in trainable(model).values():
        tensor.data.copy_(0.1 * torch.randn(tensor.shape))
    set_recomputing(model, "full" if team.rank % 2 else "none")
    parts = [[Row(list(range(1, 3 + length)), {}, start=1)] for length in range(5)]
    with base.family.bind(base.family.backends("torch", device, precision, "peft"), device):
        _, gradient = loss_and_gradient(model, parts, packed=True, team=team)
    assert gradient.isfinite().all()
    assert gradient.any()
    return identity, digest_tensors({"gradient": gradient})


def unsharded(folder, skip_modules, device="cpu"):
    return ours(folder, device) if skip_modules else load_base(folder, head=True)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def bytes_held(base, shards):
    """In the storage of every tensor of FSDP2's or the model's, with the last layer gathered."""
    states = (layer._get_fsdp_state() for layer in shards._layers)
    managed = [each for state in states for each in state._fsdp_param_group.fsdp_params]
    tensors = [x for each in managed for x in (each._sharded_param_data, *each.all_gather_outputs)]
    tensors += [x for x in base.model.parameters() if not hasattr(x, "source")]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def on_a_rank(folder, rank, port):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "4"}
    os.environ.update(place, RANK=str(rank))
    found = []
    bitsandbytes()  # now, or its files would count as read
    with joined("cpu") as team:
        for skip_modules, precision in SETTINGS:
            with sharing(team, "cpu", True) as (shared, shards):
                before = bytes_read()
                base = ours(folder, skip_modules=skip_modules, shards=shards)
                read = bytes_read() - before
                found.append([outcome(base, precision, team=shared), read])
                base.backbone.layers[3].mlp.experts.down_proj.sum()
                found[-1].append(bytes_held(base, shards))
    return found


def test_four_ranks_each_read_and_hold_a_part_and_give_the_bits_of_one(folder):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.pipeline.imports"])
    with ProcessPoolExecutor(4, context) as pool:
        ranks = pool.map(on_a_rank, [folder] * 4, range(4), [free_port()] * 4, timeout=240)
        with torch_settings_kept():
            expected = [outcome(unsharded(folder, skip), kind) for skip, kind in SETTINGS]
        ranks = list(ranks)
    size = sum(x.nbytes for x in load_base(folder, head=True).model.parameters())
    assert len({gradient for _, gradient in expected}) == len(SETTINGS)
    for own in ranks:
        assert [found for found, _, _ in own] == expected
        # The first load also reads the modules that it imports.
        assert all(0.2 * size < read < 0.4 * size for _, read, _ in own[1:])
        assert [0.25 * size < held < 0.4 * size for _, _, held in own] == [True, True, False]
        assert own[-1][-1] < 0.12 * size


@pytest.mark.parametrize("device", DEVICES)
def test_one_rank_gives_the_bits_of_no_sharding(device, tmp_path):
    write_published(tmp_path, "granite-4.0-h-tiny")  # its output layer is its embedding
    for skip_modules, precision in SETTINGS:
        with torch_settings_kept():
            expected = outcome(unsharded(tmp_path, skip_modules, device), precision, device)
            with sharing(ALONE, device, True) as (team, shards):
                base = ours(tmp_path, device, skip_modules, shards)
                assert outcome(base, precision, device, team) == expected
    assert not torch.distributed.is_initialized()


def test_the_others_are_served_before_the_leader_starts_on_slow_work():
    order = []
    Team(before_exchange=lambda: order.append("serve")).from_leader(lambda: order.append("work"))
    assert order == ["serve", "work"]
