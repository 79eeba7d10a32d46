"""One message in place of a traceback, when the memory runs out."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from harness.errors import HarnessError, UsageError

# Of torch's allocator on a GPU, CUDA and Triton; of cuBLAS; and of torch's on a CPU.
_NO_MEMORY = re.compile(r"out of memory|CUBLAS_STATUS_ALLOC_FAILED|can't allocate memory")


@contextmanager
def if_memory_runs_out(advice: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError, HarnessError) as error:
        # An exchange between ranks words any failure as its own.
        is_cause = isinstance(error, MemoryError) or _NO_MEMORY.search(str(error))
        if not is_cause or isinstance(error, UsageError):
            raise
        raise UsageError(f"out of memory. {advice()}") from error
