"""A codebook GPT's data: codes shaped [examples, codebooks, block size], their metadata, and a tokenizer."""

import hashlib
import random
import re
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from genbench.datasets.base import IGNORED, Arrays, Dataset, locate_draw
from genbench.datasets.metadata import MAX_METADATA_BYTES, Lines, prefix_text, read_metadata
from genbench.datasets.token_files import ID_TYPE, TokenFile, files_in, fingerprints
from genbench.plan.files import read_text
from genbench.spec.base import digest, plural
from genbench.spec.errors import BadInput, summarize
from genbench.spec.shapes import CodebookShape

METADATA_NAME = re.compile(r"semantic_(.+)_meta_val\.json")
_CODES_NAME = re.compile(r"semantic_(.+)_val\.bin")
_PADDING = 0


class _Part(NamedTuple):
    codes: TokenFile
    metadata: list[Lines]


class CodebookDataset(Dataset):
    def __init__(self, folder: Path, block_size: int, shape: CodebookShape) -> None:
        self._shape, self._block_size = shape, block_size
        self._parts = [self._open(codes, metadata) for codes, metadata in _pairs(folder)]
        self.files = [part.codes for part in self._parts]
        self._ends = list(accumulate(len(part.metadata) for part in self._parts))
        self._tokenizer, self._tokenizer_digest = _open_tokenizer(folder, shape)

    def fingerprint(self) -> object:
        return [fingerprints(self.files), [digest(part.metadata) for part in self._parts], self._tokenizer_digest]

    def row(self, draw: random.Random) -> Arrays:
        """The prefix's ids, the codes that follow it, and the codes that its last id and each of those predict."""
        shape, (part, example) = self._shape, locate_draw(self._ends, draw)
        codes, metadata = self._parts[part]
        size, steps = shape.codebooks * self._block_size, self._block_size - shape.prefix_tokens + 1
        frames = codes.read(example * size, size).reshape(shape.codebooks, -1)
        # The id after the last entry stands for a codebook that has not begun.
        shifted = np.full((steps, shape.codebooks), shape.entries, np.int64)
        for codebook in range(min(shape.codebooks, steps)):
            shifted[codebook:, codebook] = frames[codebook, : steps - codebook]
        ids = self._tokenizer.encode(prefix_text(metadata[example], draw)).ids[: shape.prefix_tokens]
        prefix = np.full(shape.prefix_tokens, _PADDING, np.int64)
        prefix[: len(ids)] = ids
        return prefix, shifted[:-1], np.where(shifted == shape.entries, IGNORED, shifted)

    def _open(self, path: Path, metadata_path: Path) -> _Part:
        codes, metadata = TokenFile.at(path, self._shape.entries), read_metadata(metadata_path)
        codebooks, listed = self._shape.codebooks, len(metadata)
        examples, rest = divmod(codes.count, codebooks * self._block_size)
        if examples == listed and not rest:
            return _Part(codes, metadata)
        fitting = listed and codes.count % (codebooks * listed) == 0 and codes.count // (codebooks * listed)
        other = f", or use --block-size {fitting}, at which they agree" if fitting else ""
        if rest:
            raise BadInput(
                f"{path} has a size of {codes.count * ID_TYPE.itemsize:,} bytes, which does not fit the shape "
                f"[examples, {codebooks}, {self._block_size}] in uint16. Write it and its metadata again{other}."
            )
        raise BadInput(
            f"{path} holds {plural(examples, 'example')} at a block size of {self._block_size}, and "
            f"{metadata_path.name} lists {listed:,}. Give each example one object{other}."
        )


def _pairs(folder: Path) -> list[tuple[Path, Path]]:
    def by_dataset(pattern: re.Pattern[str]) -> dict[str, Path]:
        return {pattern.sub(r"\1", path.name.lower()): path for path in files_in(folder, pattern.fullmatch)}

    codes, metadata = by_dataset(_CODES_NAME), by_dataset(METADATA_NAME)
    for name in sorted(codes.keys() ^ metadata.keys()):
        lacking = f"semantic_{name}_meta_val.json" if name in codes else f"semantic_{name}_val.bin"
        raise BadInput(f"{(codes | metadata)[name]} has no {lacking} beside it. Add that, or remove it.")
    if not codes:
        raise BadInput(
            f"{folder} holds no semantic_NAME_val.bin. Put those in it, each with its semantic_NAME_meta_val.json, "
            "and a tokenizer.json; or drop --data for seeded ones."
        )
    return [(codes[name], metadata[name]) for name in sorted(codes)]


def _open_tokenizer(folder: Path, shape: CodebookShape) -> tuple[Any, str]:
    paths = files_in(folder, lambda name: name.endswith("tokenizer.json"))
    if len(paths) != 1:
        found = ", ".join(path.name for path in paths) or "none"
        raise BadInput(f"{folder} must hold one *tokenizer.json, for the text prefix, and has {found}. Keep just one.")
    text = read_text(paths[0], MAX_METADATA_BYTES)
    try:
        tokenizer = Tokenizer.from_str(text)
        tokenizer.encode("a \N{SNOWMAN}")
    except Exception as error:
        raise BadInput(
            f"{paths[0]} is no tokenizer that takes any text ({summarize(error, 160)}). "
            "Use a file that the `tokenizers` library saved."
        ) from None
    if (largest := max(tokenizer.get_vocab().values(), default=0)) >= shape.body.vocabulary:
        raise BadInput(
            f"{paths[0]} has the id {largest:,}, past the model's text vocabulary of {shape.body.vocabulary:,}. "
            "Use a smaller tokenizer, such as multilingual BERT's."
        )
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, hashlib.sha256(text.strip().encode()).hexdigest()
