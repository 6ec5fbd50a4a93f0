"""Files of uint16 token ids. They are mapped, and only ever read in small pieces."""

import hashlib
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from genbench.spec.errors import BadInput

Ids = NDArray[np.int64]
ID_TYPE = np.dtype("<u2")
# Before a run, this many windows of this many ids are looked at, spread over a folder's files.
_WINDOWS, _WINDOW_IDS = 512, 2**13
_FEWEST_WINDOWS_A_FILE = 3
_IDS_TO_TELL_THE_WIDTH = 64


@dataclass
class TokenFile:
    path: Path
    count: int
    vocabulary: int
    may_be_cached: bool = True

    @classmethod
    def at(cls, path: Path, vocabulary: int) -> "TokenFile":
        try:
            size = path.stat().st_size
        except OSError as error:
            raise unreadable(path, error) from None
        if size == 0 or not path.is_file():
            raise BadInput(f"{path} is {'not a plain file' if size else 'empty'}. Write it again, or remove it.")
        if size % ID_TYPE.itemsize:
            raise BadInput(
                f"{path} has {size:,} bytes, an odd number, so it is cut short or does not hold uint16 ids. "
                "Write it again with `ids.astype('uint16').tofile(path)`."
            )
        return cls(path, size // ID_TYPE.itemsize, vocabulary)

    @contextmanager
    def mapped(self, first: int, size: int) -> Iterator[tuple[mmap.mmap, int]]:
        """A map that holds these bytes, and where in it they start.

        It is made afresh each time: in a map that stayed, every page ever read would count as the case's memory.
        """
        start, self.may_be_cached = first % mmap.ALLOCATIONGRANULARITY, True
        try:
            with (
                self.path.open("rb", buffering=0) as file,
                mmap.mmap(file.fileno(), start + size, access=mmap.ACCESS_READ, offset=first - start) as pages,
            ):
                # Rows are drawn at random. Reading ahead would be waste in a large file, and would cache a small one.
                pages.madvise(mmap.MADV_RANDOM)
                yield pages, start
        except OSError as error:
            raise unreadable(self.path, error) from None
        except ValueError:
            raise BadInput(f"{self.path} has shrunk since the run began. Leave the data alone meanwhile.") from None

    def read(self, start: int, count: int) -> Ids:
        with self.mapped(start * ID_TYPE.itemsize, count * ID_TYPE.itemsize) as (pages, offset):
            pages.madvise(mmap.MADV_WILLNEED)  # One request to the disk, and not one for each page.
            ids = np.frombuffer(pages, ID_TYPE, count, offset).astype(np.int64)
        if ids.max() >= self.vocabulary:
            at = int((ids >= self.vocabulary).argmax())
            raise BadInput(
                f"{self.path} holds the id {ids[at]:,} at index {start + at:,}, past the model's vocabulary of "
                f"{self.vocabulary:,}. Use data that was tokenized for this model, as bare uint16 ids with no header."
            )
        return ids


def fingerprints(files: Sequence[TokenFile]) -> list[str]:
    """Of each file's length, and of windows from its start to its end, whose ids are checked on the way."""
    windows = max(_FEWEST_WINDOWS_A_FILE, _WINDOWS // len(files))
    found = []
    for file in files:
        _refuse_wider_ids(file)
        length, digest = min(_WINDOW_IDS, file.count), hashlib.sha256(str(file.count).encode())
        gaps = max(1, min(windows - 1, file.count // length))
        for gap in range(gaps + 1):
            digest.update(file.read((file.count - length) * gap // gaps, length).astype(ID_TYPE).tobytes())
        found.append(digest.hexdigest())
    return found


def _refuse_wider_ids(file: TokenFile) -> None:
    """Read as uint16, every second value of those is a high half, which is next to 0 and passes for an id."""
    ids = file.read(0, min(_WINDOW_IDS, file.count))
    if len(ids) >= _IDS_TO_TELL_THE_WIDTH and ids[1::2].max() * 1024 < ids[::2].max():
        raise BadInput(
            f"{file.path} seems to hold 32-bit or 64-bit ids: read as uint16, every second one is about 0. Write it "
            "again with `ids.astype('uint16').tofile(path)`. Ids past 65,535 wrap, which suits timing."
        )


def files_in(folder: Path, is_wanted: Callable[[str], object]) -> list[Path]:
    """By their names in lower case. Hidden ones, such as those that macOS leaves beside a copy, never count."""
    try:
        names = sorted(os.listdir(folder))  # noqa: PTH208
    except OSError as error:
        raise unreadable(folder, error) from None
    return [folder / name for name in names if not name.startswith(".") and is_wanted(name.lower())]


def unreadable(path: Path, error: OSError) -> BadInput:
    return BadInput(f"cannot read {path}: {error.strerror}. Check the path and its permissions.")
