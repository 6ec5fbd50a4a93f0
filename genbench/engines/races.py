"""Keeping the result of a race between kernels, so that every repeat runs the same ones."""

import json
import os
from pathlib import Path

import torch

from genbench.core.base import digest
from genbench.targets.base import Target
from genbench.targets.cache import scratch_folder

# Each candidate's microseconds a layer, the winner first, and then why each of the others is out.
Ranking = dict[str, float | str]


class SavedRace:
    """It lies beside the compiled code, whose folder is for one device and one count of threads."""

    def __init__(self, target: Target, *identity: object) -> None:
        folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
        key = digest([*identity, target.versions(), torch.__version__, target.ranks.rank])
        self._path = Path(folder, "races", f"{key[-24:]}.json") if folder else None

    def read(self) -> Ranking | None:
        return json.loads(self._path.read_bytes()) if self._path and self._path.exists() else None

    def write(self, ranking: Ranking) -> None:
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with scratch_folder(self._path.parent) as scratch:
                (scratch / self._path.name).write_text(json.dumps(ranking))
                (scratch / self._path.name).replace(self._path)
