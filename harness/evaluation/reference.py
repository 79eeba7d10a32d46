"""The few log-probabilities that an export or a server is compared with, and their file."""

import json
from pathlib import Path
from typing import Any

import cattrs
from attrs import frozen

from harness.errors import UsageError
from harness.identity.files import read_limited, write_atomically
from harness.identity.strict_json import load_object

VERSION = 1
SCALES = (0.95, 0.9, 0.75, 0.5, 0.0)
"""The adapter is also run at these, to learn what a given divergence amounts to."""
_MAX_BYTES = 256 << 20


@frozen
class Token:
    id: int
    logprob: float
    spellings: list[str]
    """For a server that names tokens by their text. Empty if no text singles it out."""


@frozen
class Place:
    """What the model expects after the first `context` tokens of a row."""

    context: int
    adapter: list[Token]
    base: list[Token]
    scaled: list[float]
    """The divergence from the adapter at each of the reference's `scales`."""


@frozen
class Prompt:
    """A row's question as a client would send it, and the text and tokens that it must become."""

    text: str
    tokens: list[int]
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    thinking: bool = False


@frozen
class ReferenceRow:
    id: str
    tokens: list[int]
    places: list[Place]
    """The first is where the answer begins. For a classifier, its tokens are the classes."""
    prompt: Prompt | None = None


@frozen
class Reference:
    rows: list[ReferenceRow]
    stops: list[int]
    scales: list[float]
    version: int = VERSION


def write_reference(path: Path, reference: Reference) -> None:
    text = json.dumps(cattrs.unstructure(reference), ensure_ascii=False, separators=(",", ":"))
    write_atomically(path, f"{text}\n".encode())


def read_reference(path: Path) -> Reference:
    values = load_object(read_limited(path, _MAX_BYTES), str(path))
    if values.get("version") != VERSION:
        raise UsageError(f"{path} is of version {values.get('version')}: upgrade harness")
    return cattrs.structure(values, Reference)
