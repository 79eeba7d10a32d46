"""Fresh Python processes to run gates in."""

import math
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager

from joblib.externals.loky import ProcessPoolExecutor, process_executor

from harness.recording.tuning import spare_the_collector

_IDLE_SECONDS = 300
GATE_ENVIRONMENT = {
    # Workers share the cores, so an idle thread must sleep and not spin.
    "OMP_WAIT_POLICY": "PASSIVE",
    "GOMP_SPINCOUNT": "0",
    "OPENBLAS_NUM_THREADS": "1",
    # Each worker would repeat every library's advice.
    "PYTHONWARNINGS": "ignore",
}


def other_hash_seeds() -> tuple[str, str]:
    """Two values of PYTHONHASHSEED, neither of them this process's."""
    first, second, *_ = (seed for seed in "123" if seed != os.environ.get("PYTHONHASHSEED"))
    return first, second


@contextmanager
def fresh_processes(
    count: int, hash_seed: str, environment: Mapping[str, str] | None = None
) -> Iterator[Executor]:
    """loky, unlike multiprocessing, sets a child's environment and leaves `__main__` alone."""
    variables = {"PYTHONHASHSEED": hash_seed, **(environment or {})}
    # The time-out ends the workers of a parent that was killed.
    pool = ProcessPoolExecutor(count, env=variables, timeout=_IDLE_SECONDS, initializer=_settle_in)
    try:
        yield pool
    except BaseException:
        pool.shutdown(kill_workers=True)
        raise
    pool.shutdown()


def _settle_in() -> None:
    spare_the_collector()
    # loky replaces a worker that has grown by 300 MB, as importing transformers makes it.
    process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
