"""The built-in data: tell a character's properties from its name, in Unicode 3.2.

The standard library keeps that version frozen, so every Python gives the same rows.
"""

import hashlib
import sys
from collections.abc import Iterator
from unicodedata import ucd_3_2_0 as ucd

# These names are made from the code point, and would be nine rows in ten.
_GENERATED_NAMES = ("CJK ", "HANGUL SYLLABLE")
_HELD_OUT_ONE_IN = 10


def unicode_rows() -> Iterator[tuple[str, str, str, dict[str, str | None]]]:
    """Each character's split, code point, name and properties."""
    for point in range(sys.maxunicode + 1):
        name = ucd.name(chr(point), "")
        if name and not name.startswith(_GENERATED_NAMES):
            is_held_out = hashlib.sha256(name.encode()).digest()[0] % _HELD_OUT_ONE_IN == 0
            split = "test" if is_held_out else "train"
            yield split, f"U+{point:04X}", name, _properties(chr(point))


def _properties(character: str) -> dict[str, str | None]:
    first, _, _ = ucd.decomposition(character).partition(" ")
    tag = first.strip("<>") if first.startswith("<") else "canonical"
    return {
        "category": ucd.category(character),
        "bidirectional": ucd.bidirectional(character),
        "decomposition": tag if first else None,
    }
