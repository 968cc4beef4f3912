"""Whether an agent runs one of recurl's algorithms just as it was written."""

import functools
import inspect
import sys
import zlib
from typing import Any

from recurl.ops.program import is_stock

# Of the files that the compiled losses were written for.
_CHECKSUMS = {"ppo": 2185027590, "sac": 309764696}


def runs_stock(agent: Any, algorithm: str, step: str, *methods: str) -> bool:
    """Whether its `losses` and `step` are that algorithm's, and these `methods` are unchanged."""
    homes = {getattr(getattr(agent, name, None), "__module__", "") for name in ("losses", step)}
    is_ours = homes == {f"recurl.algorithms.{algorithm}"} and is_unedited(algorithm)
    is_unchanged = is_stock(agent, "losses", step, "optimize", "features", *methods)
    return is_ours and is_unchanged and agent.preprocessor.is_stock()


@functools.cache
def is_unedited(algorithm: str) -> bool:
    """People edit an algorithm's file where it is installed, and what they write there must run."""
    try:
        source = inspect.getsource(sys.modules[f"recurl.algorithms.{algorithm}"])
    except OSError:
        return False
    return zlib.crc32(source.encode()) == _CHECKSUMS[algorithm]
