"""Load a base for an adapter that was trained elsewhere, with the class that its task needs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.adapters.selection import HEAD_NAMES
from harness.errors import AdapterRefused
from harness.identity.note import Note
from harness.models.architecture import load_config
from harness.models.loading import NotBF16, load_pretrained
from harness.models.precision import widen_where_needed


@contextmanager
def refusing_wide_bases() -> Iterator[None]:
    """Outside the pipeline, the remedy is a flag and not a param."""
    try:
        yield
    except NotBF16 as error:
        raise AdapterRefused(
            f"adapter refused: the base's matrices are stored as {error.stored_as}, not BF16.\n"
            "  To score the base rounded to BF16, and have the receipt say so, pass --round-base."
        ) from None


def load_for_scoring(folder: Path, auto_class: str, *, round_base: bool, **changes: Any) -> Any:
    """`changes` are to its config."""
    options = {"config": _changed_config(folder, changes)} if changes else {}
    model, _ = load_pretrained(folder, auto_class, head=False, round_to_bf16=round_base, **options)
    if not round_base:
        widen_where_needed(model, keep=HEAD_NAMES)
    return model


def _changed_config(folder: Path, changes: Mapping[str, Any]) -> Any:
    """A wrapper's head may read either its own config or its text model's."""
    config = load_config(folder, remote_code=False)
    for part in (config, config.get_text_config()):
        for name, value in changes.items():
            setattr(part, name, value)
    return config


def require_same_base(base: dict[str, str], note: Note) -> dict[str, str]:
    if other := [part for part, digest in base.items() if note.base.get(part, digest) != digest]:
        lines = (f"\n    {p}: trained on {note.base[p][:12]}, given {base[p][:12]}" for p in other)
        raise AdapterRefused(f"adapter refused: it was trained on another base{''.join(lines)}")
    return base


def output_layer_names(model: Any) -> list[str]:
    head = model.get_output_embeddings()
    return [name for name, module in model.named_modules() if module is head]
