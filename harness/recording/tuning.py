"""Settings of the collector, OpenMP and malloc that speed up our processes, and change no bit."""

import atexit
import ctypes
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

SPIN_COUNT = 10_000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def spare_the_collector() -> None:
    """Full collections walk all of torch and transformers, for a fifth of their import time."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(_skip_the_last_collection)


@contextmanager
def without_collections() -> Iterator[None]:
    """For a command that makes many objects and frees few, which would only be walked again."""
    spare_the_collector()
    gc.disable()
    try:
        yield
    finally:
        # This makes every object old, or the collector would walk them all once it is on.
        gc.freeze()
        gc.unfreeze()
        gc.enable()


def limit_spinning() -> None:
    """Before torch is imported. A setting of the user's is kept.

    Between operators, OpenMP's threads spin for milliseconds. On a busy machine they then keep
    each other off the cores. If they slept much sooner, most operators would have to wake them.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPIN_COUNT))


def keep_freed_memory() -> None:
    """glibc gives each large tensor back to the system, and the next one faults its pages in."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _skip_the_last_collection() -> None:
    """Not with nanobind loaded, as by Triton 3.9: it reports all that is left as a leak."""
    if any(meta.__module__ == "nanobind" for meta in type.__subclasses__(type)):
        gc.unfreeze()
    else:
        gc.freeze()
