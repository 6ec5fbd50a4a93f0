"""What training asks of a folder of data."""

import random
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from genbench.datasets.token_files import Ids, TokenFile

# The model's inputs, then its targets.
Arrays = tuple[Ids, ...]
# A target that counts for nothing, as torch's cross-entropy takes it.
IGNORED = -100


class Dataset(ABC):
    """Constructing one checks its files' sizes. Any fault in them raises BadInput, which names the file."""

    # All that `row` reads.
    files: list[TokenFile]

    @abstractmethod
    def fingerprint(self) -> object:
        """A JSON value that follows the content, not the place. It reads a bounded sample, and checks its ids."""

    @abstractmethod
    def row(self, draw: random.Random) -> Arrays: ...

    def batch(self, rows: int, draw: random.Random) -> Arrays:
        return tuple(np.stack(parts) for parts in zip(*(self.row(draw) for _ in range(rows)), strict=True))


def locate_draw(ends: Sequence[int], draw: random.Random) -> tuple[int, int]:
    """A part, in proportion to its size, and a place in it. `ends` is the running sum of the sizes."""
    # random() is the one method whose sequence Python promises never to change.
    place = int(draw.random() * ends[-1])
    part = bisect_right(ends, place)
    return part, place - (ends[part - 1] if part else 0)
