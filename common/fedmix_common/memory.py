"""A lack of memory comes and goes, so it must never decide how something is computed."""

import re
from collections.abc import Callable

TRIES = 3  # of work that runs out of memory
# Torch has a type only for its GPU allocator. The CPU's, CUDA and its libraries raise RuntimeError.
_SIGNS = re.compile(r"MemoryError|out of memory|DefaultCPUAllocator|bad_alloc|ALLOC(ATION)?_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    """It goes by the words, so it also knows an error that a worker has reported."""
    return bool(_SIGNS.search(f"{type(error).__name__}: {error}"))


def passes(trial: Callable[[], bool]) -> bool:
    """A trial that raises has failed, unless memory ran out. It must be safe to repeat."""
    tries = 0
    while True:
        try:
            return trial()
        except Exception as error:
            if not is_out_of_memory(error):
                return False
            if (tries := tries + 1) == TRIES:
                raise
