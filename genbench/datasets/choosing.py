"""Which data a case trains on."""

from functools import lru_cache
from pathlib import Path

from genbench.datasets import seeded
from genbench.datasets.base import Dataset
from genbench.datasets.codebooks import CodebookDataset
from genbench.datasets.flat import FlatDataset
from genbench.datasets.token_files import files_in
from genbench.spec.base import digest
from genbench.spec.model import Assignment
from genbench.spec.shapes import CodebookShape


def open_dataset(assignment: Assignment) -> Dataset:
    data = assignment.training.data
    return _open(Path(data) if data else _recipe(assignment).folder(), *_form(assignment))


def make_seeded_data(assignment: Assignment) -> None:
    if not assignment.training.data:
        _recipe(assignment).folder()


def data_identity(assignment: Assignment) -> str:
    """The same on every machine. Raises BadInput for a fault in the user's files."""
    if not (data := assignment.training.data):
        return _recipe(assignment).name
    stats = (path.stat() for path in files_in(Path(data), bool) if path.exists())
    return _identity(Path(data), tuple((each.st_size, each.st_mtime_ns) for each in stats), *_form(assignment))


@lru_cache(maxsize=256)
def _identity(folder: Path, state: object, block_size: int, vocabulary: int, shape: CodebookShape | None) -> str:
    """A sweep looks at its files once, for as long as their `state` holds."""
    return digest(_open(folder, block_size, vocabulary, shape).fingerprint())


def _form(assignment: Assignment) -> tuple[int, int, CodebookShape | None]:
    request = assignment.training
    return request.block_size, assignment.model.vocabulary, request.codebook_shape


def _open(folder: Path, block_size: int, vocabulary: int, shape: CodebookShape | None) -> Dataset:
    return CodebookDataset(folder, block_size, shape) if shape else FlatDataset(folder, block_size, vocabulary)


def _recipe(assignment: Assignment) -> seeded.Recipe:
    block_size, vocabulary, shape = _form(assignment)
    return seeded.codebook_recipe(block_size, shape) if shape else seeded.flat_recipe(block_size, vocabulary)
