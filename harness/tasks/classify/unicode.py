"""The built-in data: tell a character's properties from its name, in Unicode 3.2.

The standard library keeps that version frozen, so every Python gives the same rows.
"""

import hashlib
import sys
from collections.abc import Sequence
from unicodedata import ucd_3_2_0 as ucd

from harness.tasks.classify.examples import LabelledText

# These names are made from the code point, and would be nine rows in ten.
_GENERATED_NAMES = ("CJK ", "HANGUL SYLLABLE")
_HELD_OUT_ONE_IN = 10


def unicode_splits(heads: Sequence[str]) -> dict[str, list[LabelledText]]:
    splits: dict[str, list[LabelledText]] = {"train": [], "test": []}
    for character in map(chr, range(sys.maxunicode + 1)):
        name = ucd.name(character, "")
        if name and not name.startswith(_GENERATED_NAMES):
            properties = _properties(character)
            labels = {head: properties[head] for head in heads}
            splits[_split(name)].append(LabelledText(f"U+{ord(character):04X}", name, labels))
    return splits


def _split(name: str) -> str:
    return "test" if hashlib.sha256(name.encode()).digest()[0] % _HELD_OUT_ONE_IN == 0 else "train"


def _properties(character: str) -> dict[str, str | None]:
    first, _, _ = ucd.decomposition(character).partition(" ")
    tag = first.strip("<>") if first.startswith("<") else "canonical"
    return {
        "category": ucd.category(character),
        "bidirectional": ucd.bidirectional(character),
        "decomposition": tag if first else None,
    }
