"""Micro-batches of one bucket have the same shapes, and a graph's packing hides the rest."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from harness.data.batches import collate, collate_filled, collate_widened
from harness.data.rows import Row
from harness.errors import UsageError
from harness.kernels.buckets import Bucket
from harness.kernels.packing import CHUNK, Packing


@pytest.mark.parametrize(
    ("longest", "limit", "width"), [(1, 999, 32), (33, 999, 64), (513, 999, 640), (513, 600, 600)]
)
def test_padded_rows_are_widened_but_not_past_the_models_limit(longest, limit, width):
    rows = [Row([7] * length, {"head": 1}) for length in (1, longest)]
    batch = collate_widened(rows, "cpu", limit)
    assert (batch.tokens.shape, batch.places.tolist()) == ((2, width), [0, width + longest - 1])


def test_a_function_of_rows_has_the_gradient_that_it_has_on_each_alone():
    x, lengths = torch.arange(6.0)[None].requires_grad_(), [1, 3, 2]
    packed = Packing.of(lengths, "cpu").by_rows(lambda rows: rows.cumsum(1), x)
    alone = torch.cat([row.cumsum(1) for row in x.split(lengths, 1)], 1)
    assert torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (packed, alone)))


any_length = st.integers(1, 3000) | st.sampled_from([1, CHUNK, CHUNK + 1])


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.lists(any_length, min_size=1, max_size=70))
@example([1] * 64)
@example([CHUNK] * 64)
@example([240])
def test_filled_rows_have_exactly_the_shapes_of_their_bucket(lengths):
    rows = [Row([7] * length, {"head": 1}) for length in lengths]
    (bucket, batch), plain = collate_filled(rows, "cpu"), collate(rows, "cpu", packed=True)
    packing, real = batch.packing, sum(lengths)
    assert batch.tokens.shape == packing.positions.shape == (1, bucket.tokens)
    assert (len(packing.chunks), len(packing.bounds)) == (bucket.chunks, bucket.rows + 1)
    assert max(packing.lengths) <= packing.longest == bucket.longest
    assert packing.lengths[: len(lengths)] == tuple(lengths)
    assert torch.equal(batch.tokens[:, :real], plain.tokens)
    assert torch.equal(batch.places, plain.places)
    assert bucket.tokens - real <= 4 * max(len(lengths), 8) + max(256, bucket.tokens // 16)


def test_a_run_of_short_rows_needs_few_buckets():
    batches = torch.randint(32, 513, (1000, 32), generator=torch.Generator().manual_seed(0))
    assert len({Bucket.of(lengths) for lengths in batches.tolist()}) < 25


def test_a_graphs_packing_takes_other_rows_and_refuses_to_tell_their_lengths():
    first, second = Packing.of([70, 3, 0], "cpu"), Packing.of([4, 69, 0], "cpu")
    held = first.on_device_alone()
    held.overwrite(second)
    for name in ("positions", "bounds", "chunks"):
        assert torch.equal(getattr(held, name), getattr(second, name))
        assert not torch.equal(getattr(first, name), getattr(second, name))
    for read in (lambda: held.host_bounds, lambda: held.by_rows(torch.neg, held.positions)):
        with pytest.raises(UsageError, match=r"turn train\.graphs off"):
            read()
