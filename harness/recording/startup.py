"""For the processes that are ours: a stage, or a gate's worker."""

import atexit
import gc


def spare_the_collector() -> None:
    """Full collections walk all of torch and transformers, for a fifth of their import time."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(_skip_the_last_collection)


def _skip_the_last_collection() -> None:
    """Not with nanobind loaded, as by Triton 3.9: it reports all that is left as a leak."""
    if not any(meta.__module__ == "nanobind" for meta in type.__subclasses__(type)):
        gc.freeze()
