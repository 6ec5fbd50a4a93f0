"""A language model's data: flat `*.bin` files, as nanoGPT writes them."""

import random
from itertools import accumulate
from pathlib import Path

from genbench.datasets.base import Arrays, Dataset, locate_draw
from genbench.datasets.codebooks import METADATA_NAME
from genbench.datasets.token_files import TokenFile, files_in, fingerprints
from genbench.spec.errors import BadInput


class FlatDataset(Dataset):
    def __init__(self, folder: Path, block_size: int, vocabulary: int) -> None:
        if metadata := files_in(folder, METADATA_NAME.fullmatch):
            raise BadInput(
                f"{metadata[0]} shows that this is the codebook GPT's data. Use --model shape:semantic-gpt, "
                "or a folder of flat *.bin files."
            )
        self.files = [TokenFile.at(path, vocabulary) for path in files_in(folder, lambda name: name.endswith(".bin"))]
        if not self.files:
            raise BadInput(
                f"{folder} holds no *.bin file. Put uint16 token files in it, or drop --data for seeded ones."
            )
        for file in self.files:
            if file.count <= block_size:
                raise BadInput(
                    f"{file.path} holds {file.count:,} tokens, and a block of {block_size:,} with its next token "
                    "needs more. Lower --block-size, or remove the file."
                )
        self._block_size = block_size
        self._ends = list(accumulate(file.count - block_size for file in self.files))

    def fingerprint(self) -> object:
        return fingerprints(self.files)

    def row(self, draw: random.Random) -> Arrays:
        part, start = locate_draw(self._ends, draw)
        ids = self.files[part].read(start, self._block_size + 1)
        return ids[:-1], ids[1:]
