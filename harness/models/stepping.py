"""Run a language model on its prompts, and then a token at a time. The gates run this very code."""

from collections.abc import Sequence

from torch import Tensor

from harness.data.batches import collate
from harness.data.rows import COMPLETION, Row
from harness.kernels.binding import is_routed
from harness.kernels.cache import Cache
from harness.models.heads import ModelWithHead, last_places, pick


def prefill(model: ModelWithHead, prompts: Sequence[Sequence[int]]) -> tuple[Tensor, Cache]:
    """The logits of the token after each prompt. Kernels must be bound."""
    device = next(model.parameters()).device
    batch = collate([Row(prompt, {}) for prompt in prompts], device)
    cache = Cache([len(prompt) for prompt in prompts], device)
    if is_routed(model.backbone):
        output = model.backbone(input_ids=batch.tokens, use_cache=False, decoding=cache)
        hidden = pick(output.last_hidden_state, batch.places)
    else:
        cache.history(batch.tokens[..., None, None])
        hidden = model.hidden_at(batch.tokens, batch.places)
    cache.end_prompts()
    return model.heads(hidden)[COMPLETION], cache


def step(model: ModelWithHead, cache: Cache, tokens: Tensor) -> Tensor:
    """The logits after one more token in each row. Call `cache.end_step` before the next."""
    cache.begin_step()
    if not is_routed(model.backbone):
        # No kernel of ours keeps this model's states, so its rows run again from their start.
        rows = cache.history(tokens[:, None, None, None])
        rows = rows[:, 0, : int(cache.positions.max()) + 1, 0]
        return model(rows, last_places(rows, cache.positions + 1))[COMPLETION]
    output = model.backbone(
        input_ids=tokens[:, None],
        position_ids=cache.positions[:, None],
        use_cache=False,
        decoding=cache,
    )
    return model.heads(output.last_hidden_state[:, 0])[COMPLETION]
