"""A small grouped-query decoder, whose attention function can be swapped."""

import torch
from torch import Tensor, nn

from harness.gates.engine.execution import Function

VOCABULARY, HEADS, KV_HEADS, HEAD_SIZE = 256, 8, 2, 32
_WIDTH, _LAYERS = HEADS * HEAD_SIZE, 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(_WIDTH, 1e-6), nn.RMSNorm(_WIDTH, 1e-6)
        self.q_proj = nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.k_proj = nn.Linear(_WIDTH, KV_HEADS * HEAD_SIZE, bias=False)
        self.v_proj = nn.Linear(_WIDTH, KV_HEADS * HEAD_SIZE, bias=False)
        self.o_proj = nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH))

    def forward(self, x: Tensor, attention: Function) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (
            projection(normed).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        x = x + self.o_proj(attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Decoder(nn.Module):
    """The temperature scales the logits, and leaves the loss and the gradients as they are."""

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature
        self.embedding = nn.Embedding(VOCABULARY, _WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(_LAYERS))
        self.norm = nn.RMSNorm(_WIDTH, 1e-6)
        self.head = nn.Linear(_WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor, attention: Function) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, attention)
        return self.head(self.norm(x)) * self.temperature

    def logits_loss_and_gradients(self, tokens: Tensor, attention: Function) -> dict[str, Tensor]:
        logits = self(tokens[:, :-1], attention)
        scores = logits.flatten(0, 1).float() / self.temperature
        loss = nn.functional.cross_entropy(scores, tokens[:, 1:].flatten())
        parameters = dict(self.named_parameters())
        gradients = torch.autograd.grad(loss, list(parameters.values()))
        return {"logits": logits.detach(), "loss": loss.detach()} | {
            f"d{name}": gradient for name, gradient in zip(parameters, gradients, strict=True)
        }
