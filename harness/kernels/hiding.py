"""Import transformers without the packages that it would spend seconds on, and we do not use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

_FOR_IMAGES_AND_SOUND = ("scipy", "sklearn", "torchaudio", "torchvision")


@contextmanager
def hidden(*packages: str) -> Iterator[None]:
    """Inside, those that are not loaded yet seem not to be installed."""
    absent = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


def import_transformers(*without: str) -> None:
    """For a process that is ours. Other code can still import the packages afterwards."""
    if "transformers" in sys.modules:
        return
    with hidden(*_FOR_IMAGES_AND_SOUND, *without):
        from transformers import utils

        for name in (*_FOR_IMAGES_AND_SOUND, *without):
            getattr(utils, f"is_{name}_available")()  # it keeps its first answer
