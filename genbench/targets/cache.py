"""The folder that keeps compiled code and seeded data between runs. Works without torch."""

import os
import tempfile
from pathlib import Path

from genbench.spec.errors import BadInput


def cache_root() -> Path:
    if chosen := os.environ.get("GENBENCH_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "genbench")  # noqa: PTH111


def writable_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BadInput(
            f"cannot keep compiled code or data in {folder}: {error.strerror}. "
            "Make it writable, or point GENBENCH_CACHE at another folder."
        ) from None
    return folder
