"""attrs validators whose errors name the param and its rule."""

import math
from collections.abc import Callable
from typing import Any

from harness.config.structuring import Invalid


def must(holds: Callable[[Any], bool], rule: str) -> Callable[[Any, Any, Any], None]:
    def validate(_: Any, attribute: Any, value: Any) -> None:
        if not holds(value):
            shown = list(value) if isinstance(value, tuple) else value
            raise Invalid(attribute.name, f"must be {rule}, found {shown!r}")

    return validate


POSITIVE = must(lambda value: 0 < value < math.inf, "above 0")
SEED = must(lambda value: 0 <= value < 2**32, "from 0 to 4294967295")
FRACTION = must(lambda value: 0 <= value < 1, "at least 0 and under 1")
DISTINCT = must(lambda value: 0 < len(value) == len(set(value)), "one or more distinct names")
NAMES = must(lambda value: len(value) == len(set(value)), "distinct names")
NOT_EMPTY = must(lambda value: value != "", "some text")
