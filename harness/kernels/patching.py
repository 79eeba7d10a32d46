"""Swap the attributes of a class or a module for a while. transformers and Triton offer no hook."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for name, value in attributes.items():
            getattr(owner, name)  # a name that the library has dropped must not pass in silence
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield
