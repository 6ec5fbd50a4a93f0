"""Taking a dataset's own files out of the page cache, so that the loader is timed on its disk."""

import os
import random
import resource
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

from genbench.datasets.base import locate_draw
from genbench.datasets.token_files import ID_TYPE, TokenFile

# If a tenth of the data stayed, this many pages would show it 29 times in 30.
_PROBES = 32


def evict(files: Sequence[TokenFile]) -> None:
    """Those that were read since the last time. A file that cannot be opened is the loader's to report."""
    for file in files:
        if file.may_be_cached and hasattr(os, "posix_fadvise"):
            with suppress(OSError), file.path.open("rb", buffering=0) as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                file.may_be_cached = False


def evict_and_verify(files: Sequence[TokenFile]) -> str | None:
    """None if they left the cache, and else why not."""
    if not hasattr(os, "posix_fadvise"):
        return "this system cannot take a file out of its page cache"
    for file in files:
        # Pages that are not written out yet would stay. A read-only file system has none, and may refuse.
        with suppress(OSError), file.path.open("rb", buffering=0) as opened:
            os.fdatasync(opened.fileno())
    evict(files)
    draw, ends = random.Random(0), list(accumulate(file.count for file in files))
    for _ in range(_PROBES):
        part, index = locate_draw(ends, draw)
        is_cold = _comes_from_disk(files[part], index * ID_TYPE.itemsize)
        evict([files[part]])
        if not is_cold:
            return f"{files[part].path.name} stayed in memory, as on a tmpfs or where another process maps it"
    return None


def _comes_from_disk(file: TokenFile, offset: int) -> bool:
    """By whether reading there is a major fault. mincore(2) tells only those who may write the file."""
    with file.mapped(offset, 1) as (pages, start):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
        pages[start]
        return resource.getrusage(resource.RUSAGE_THREAD).ru_majflt > before
