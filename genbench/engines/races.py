"""Keeping the result of a race between kernels, so that every repeat runs the same ones."""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError

from genbench.core.base import digest
from genbench.targets.base import Target
from genbench.targets.cache import scratch_folder
from genbench.targets.host import cpu_features, cpu_name

# Each candidate's microseconds a layer, the winner first, and then why each of the others is out.
Ranking = dict[str, float | str]
_RANKING = TypeAdapter(Ranking)


class SavedRace:
    """It lies beside the compiled code, in a folder that a user may have chosen and may share between machines."""

    def __init__(self, target: Target, candidates: Collection[str], *identity: object) -> None:
        folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
        machine = cpu_name(), sorted(cpu_features()), target.versions()
        key = digest([list(candidates), *identity, machine, torch.__version__, target.ranks.rank])
        self._candidates = set(candidates)
        self._path = Path(folder, "races", f"{key[-24:]}.json") if folder else None

    def read(self) -> Ranking | None:
        """None too for a damaged file, as a power cut leaves one. The race is then run again."""
        with suppress(FileNotFoundError, ValidationError):
            if self._path and (ranking := _RANKING.validate_json(self._path.read_bytes())).keys() == self._candidates:
                return ranking
        return None

    def write(self, ranking: Ranking) -> None:
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with scratch_folder(self._path.parent) as scratch:
                (scratch / self._path.name).write_text(json.dumps(ranking))
                (scratch / self._path.name).replace(self._path)
