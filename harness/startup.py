"""For the processes that are ours: a stage, or a gate's worker."""

import atexit
import gc


def spare_the_collector() -> None:
    """Full collections walk all of torch and transformers, for a fifth of their import time."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)
