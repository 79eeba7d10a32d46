"""Dense Qwen4: Gated DeltaNet, and attention over the blocks of keys that an indexer picks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from harness.kernels.bound import Bound, require_whole_rows
from harness.kernels.packages import modeling
from harness.kernels.patching import replaced
from harness.models.families import layers, proxy
from harness.models.families.hybrid import Hybrid
from harness.models.families.qwen3_5 import Qwen35
from harness.models.shapes import Shapes


class Qwen4(Hybrid):
    name, types = "qwen4", ("qwen4", "qwen4_text")
    presets: ClassVar = {"qwen4": {"model_type": "qwen4_text"}}  # transformers' own sizes
    vision_tower = Qwen35.vision_tower
    fp32_aware = ("Qwen4TextRMSNorm",)
    not_adapted: ClassVar = {
        "index_qk_proj": "it only picks blocks, so it gets no gradient",
        "block_inject_weight": "it weighs the residual streams, as a router does",
    }
    proxy_layers = (
        "indexed_attention",
        "linear_attention",
        "linear_attention",
        "indexed_attention",
    )

    def lacks(self, config: Mapping[str, Any]) -> set[str]:
        return {"attention"}

    def proxy_settings(self, config: Any, shapes: Shapes) -> dict[str, Any]:
        blocks = max(1, proxy.WINDOW // 2 // config.indexer_compress_ratio)
        return super().proxy_settings(config, shapes) | {
            "indexer_budget": min(config.indexer_budget, blocks * config.indexer_compress_ratio),
            "hc_lowrank": min(config.hc_lowrank, 64),
        }

    def kernels(self, use: str) -> dict[str, str]:
        fused = layers.fused_kernels(use, "conv")
        return {"gdn": use, "conv": use, "sparse_attention": "torch"} | fused

    @contextmanager
    def bind_layers(self, bound: Bound) -> Iterator[None]:
        code = modeling(self.name)
        with (
            replaced(code, torch_chunk_gated_delta_rule=bound.gdn, causal_conv1d_fn=bound.conv),
            layers.forwards(bound, code, {"Qwen4TextAttention": _attention}),
        ):
            yield


def _attention(
    layer: Any,
    bound: Bound,
    x: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Any = None,  # never None: it counts the tokens, for transformers' indexer
    **given: Any,
) -> tuple[Tensor, None]:
    require_whole_rows(given)
    indexer, size = layer.indexer, layer.head_dim
    cos, sin = (table.expand(len(x), -1, -1) for table in position_embeddings)
    q, gate = layer.q_proj(x).unflatten(-1, (-1, 2 * size)).chunk(2, dim=-1)
    k, v = (project(x).unflatten(-1, (-1, size)) for project in (layer.k_proj, layer.v_proj))
    with torch.no_grad():
        heads = indexer.index_qk_proj(x).unflatten(-1, (-1, indexer.index_head_dim))
        index_q = _rotate(indexer.q_layernorm(heads[:, :, :-1]), cos, sin)
        index_k = torch.cat([heads[:, :, -1], cos, sin], dim=-1)[:, :, None]
    mixed = bound.sparse_attention(
        (_rotate(layer.q_norm(q), cos, sin), _rotate(layer.k_norm(k), cos, sin), v),
        (index_q, index_k),
        partial(_score_blocks, indexer),
        {"block_size": indexer.compress_ratio, "budget": indexer.token_budget},
        **given,
    )
    return layer.o_proj((mixed * gate.sigmoid()).flatten(2)), None


@torch.no_grad()
def _score_blocks(indexer: Any, queries: Tensor, keys: Tensor) -> Tensor:
    """A block's key is the mean of its tokens', turned by the angles of its first token."""
    size, block = indexer.index_head_dim, indexer.compress_ratio
    blocks = pad(keys[:, :, 0], (0, 0, 0, -keys.shape[1] % block)).unflatten(1, (-1, block))
    means = indexer.k_layernorm(blocks[..., :size].float().mean(2).to(keys.dtype))
    turned = _rotate(means[:, :, None], *blocks[:, :, 0, size:].chunk(2, dim=-1))
    return (queries.float() @ turned.float().permute(0, 2, 3, 1)).relu().sum(2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return modeling("qwen4").apply_rotary_pos_emb(x, cos=cos, sin=sin, unsqueeze_dim=2)
