"""A small drafter for speculative decoding, in plain PyTorch. It knows nothing of harness."""

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY, WIDTH, HEADS, GROUPS, MARKOV_RANK = 48, 64, 4, 2, 16


class Fp8QuantDequant(nn.Module):
    """Rounds each vector to FP8 and back, as the serving engine does."""

    def forward(self, x: Tensor) -> Tensor:
        scale = x.detach().float().abs().amax(-1, keepdim=True).clamp(min=1e-6) / 448
        rounded = ((x.detach() / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)
        return rounded + (x - x.detach())  # the gradient passes straight through


class GroupedLinear(nn.Linear):
    """A block-diagonal projection: (..., groups, inputs) to (..., groups, outputs)."""

    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__(inputs, outputs * groups, bias=False)
        self.n_groups = groups

    def forward(self, x: Tensor) -> Tensor:
        blocks = self.weight.view(self.n_groups, -1, self.in_features)
        by_group = x.reshape(-1, *x.shape[-2:]).transpose(0, 1)
        return torch.bmm(by_group, blocks.mT).transpose(0, 1).reshape(*x.shape[:-1], -1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH, 1e-6), nn.RMSNorm(WIDTH, 1e-6)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.kv_qdq, self.out_qdq = Fp8QuantDequant(), Fp8QuantDequant()
        self.out_grouped = GroupedLinear(WIDTH // GROUPS, 16, GROUPS)
        self.out = nn.Linear(16 * GROUPS, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        k, v = self.kv_qdq(k), self.kv_qdq(v)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        groups = mixed.transpose(1, 2).flatten(2).unflatten(-1, (GROUPS, -1))
        x = x + self.out(self.out_grouped(self.out_qdq(groups)).flatten(2))
        return x + self.down(functional.silu(self.up(self.mlp_norm(x))))


class MarkovHead(nn.Module):
    """A low-rank bigram table. Its rows are costly at a real vocabulary, so it keeps them."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, MARKOV_RANK)
        self.project = nn.Linear(MARKOV_RANK, VOCABULARY, bias=False)
        self.rows: dict[int, Tensor] = {}

    def forward(self, tokens: Tensor) -> Tensor:
        if self.training:
            return self.project(self.embed(tokens))
        wanted = tokens.flatten().tolist()
        for token in sorted(set(wanted) - self.rows.keys()):
            self.rows[token] = self.project(self.embed(tokens.new_tensor(token)))
        return torch.stack([self.rows[token] for token in wanted]).unflatten(0, tokens.shape)


class Drafter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm = nn.RMSNorm(WIDTH, 1e-6)
        self.vocabulary = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.markov = MarkovHead()
        self.confidence = nn.Linear(WIDTH, 1)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Logits for the next token, and the logit that the target will accept the draft."""
        hidden = self.norm(self.blocks(self.embed(tokens)))
        return self.vocabulary(hidden) + self.markov(tokens), self.confidence(hidden).squeeze(-1)


def make_base() -> Drafter:
    torch.manual_seed(0)
    return Drafter().bfloat16()
