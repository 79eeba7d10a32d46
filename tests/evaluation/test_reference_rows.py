"""A reference names the likeliest tokens, and of equal ones the first."""

import pytest
import torch

from harness.evaluation.reference_rows import TOKENS, _likeliest


@pytest.mark.parametrize("shape", [(3,), (400,), (1, 2), (7, 400)])
def test_the_likeliest_tokens_are_those_of_a_stable_sort(shape):
    ties = torch.randint(-60, 0, shape, generator=torch.Generator().manual_seed(0)).float()
    for logprobs in (ties, ties.where(ties > -2, -torch.inf)):
        whole = logprobs.argsort(dim=-1, descending=True, stable=True)
        assert torch.equal(_likeliest(logprobs), whole[..., :TOKENS])
