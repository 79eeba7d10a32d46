"""A few sizes that every micro-batch can be filled up to, so that a CUDA graph fits many."""

from collections.abc import Sequence

from attrs import frozen

from harness.kernels.packing import CHUNK

_LEAST_STEP, _STEPS_AN_OCTAVE, _LEAST_ROWS = 256, 16, 8
_LEAST_WIDTH = 32


@frozen
class Bucket:
    """All that the shapes and the launch grids of a packed forward pass depend on."""

    tokens: int
    chunks: int
    rows: int
    longest: int

    @classmethod
    def of(cls, lengths: Sequence[int]) -> "Bucket":
        real = _power_of_two(max(len(lengths), _LEAST_ROWS))
        # A filler row takes up one chunk. These spare tokens are enough to give each of them one.
        least = sum(lengths) + 2 * real
        step = max(_LEAST_STEP, _power_of_two(least) // (2 * _STEPS_AN_OCTAVE))
        tokens = -(-least // step) * step
        rows = 2 * real + (2 * real + step) // CHUNK
        return cls(tokens, tokens // CHUNK + real, rows, _power_of_two(max(*lengths, CHUNK)))

    def filler(self, lengths: Sequence[int]) -> list[int]:
        """The lengths of the rows to add: a chunk or less each, and then empty ones."""
        spare = self.tokens - sum(lengths)
        count = self.chunks - sum(-(-length // CHUNK) for length in lengths)
        empty = self.rows - len(lengths) - count
        return [(spare + index) // count for index in range(count)] + [0] * empty


def filled_width(longest: int) -> int:
    """The same for right-padded rows, which have four widths to an octave."""
    step = max(_LEAST_WIDTH, _power_of_two(longest) // 8)
    return -(-longest // step) * step


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
