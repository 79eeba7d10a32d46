"""Which tensors changed, and by how much."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.identity.weights import StoredTensor, locate_tensors
from harness.receipts.findings import Finding

_NUMPY_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "BOOL": "u1"} | {
    f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)
}
_ELEMENTS_A_BLOCK = 1 << 18


def compare_tensors(stage: str, old: Sequence[Path], new: Sequence[Path]) -> Iterator[Finding]:
    before, after = locate_tensors(old), locate_tensors(new)
    for name in sorted(before.keys() | after.keys()):
        a, b = before.get(name), after.get(name)
        if a and b and (a.dtype, a.shape) == (b.dtype, b.shape) and _same_bytes(a, b):
            continue
        details = _distance(a, b) if a and b and a.shape == b.shape else {}
        details["of"] = len(before.keys() | after.keys())
        was, now = (f"{tensor.dtype}{tensor.shape}" if tensor else None for tensor in (a, b))
        yield Finding("tensor", stage, name, was, now, details)


def _same_bytes(a: StoredTensor, b: StoredTensor) -> bool:
    return all(bytes(x) == bytes(y) for x, y in zip(a.blocks(), b.blocks(), strict=True))


def _distance(a: StoredTensor, b: StoredTensor) -> dict[str, Any]:
    """`relative` is the L2 norm of the change over that of the old tensor."""
    import numpy as np

    if a.dtype not in _NUMPY_TYPES or b.dtype not in _NUMPY_TYPES:
        return {}
    changed, largest, moved, size = 0, 0.0, 0.0, 0.0
    with np.errstate(all="ignore"):
        for x, y in zip(_values(a), _values(b), strict=True):
            differs = x.view("<u8") != y.view("<u8")
            gap = np.abs(y[differs] - x[differs])
            changed += len(gap)
            largest = float(gap.max(initial=largest))
            moved += float(np.square(gap).sum())
            size += float(np.square(x[np.isfinite(x)]).sum())
    relative = math.sqrt(moved / size) if size else math.inf if moved else 0.0
    return {
        "changed": changed,
        "elements": math.prod(a.shape),
        "max_abs": largest,
        "relative": relative,
    }


def _values(tensor: StoredTensor) -> Iterator[Any]:
    import numpy as np

    dtype = np.dtype(_NUMPY_TYPES[tensor.dtype])
    for block in tensor.blocks(_ELEMENTS_A_BLOCK * dtype.itemsize):
        values = np.frombuffer(block, dtype)
        if tensor.dtype == "BF16":  # the high half of an FP32
            values = (values.astype("<u4") << 16).view("<f4")
        yield values.astype("<f8")
