"""The environment variables that a worker starts with, and the cache that they point at."""

import getpass
import os
import platform
from contextlib import suppress
from pathlib import Path

from genbench.report.output import give_to_owner_of
from genbench.runner.compile_cache import compile_cache
from genbench.runner.temporary import temporary_folder
from genbench.targets.cache import cache_root


def base_environment() -> dict[str, str]:
    environment = {"HF_HUB_DISABLE_TELEMETRY": "1", **os.environ, "TMPDIR": str(temporary_folder())}
    # A tokenizer's threads would linger beside the measured ones.
    environment |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}
    try:
        getpass.getuser()
    except (KeyError, OSError):
        # Under `docker run --user` the uid has no name, and torch crashes asking for it.
        environment["USER"] = f"uid{os.getuid()}"
    return environment


def thread_variables(threads: int) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))


def measuring_environment(threads: int, devices: list[str], *, compiles: bool, needs_hub: bool) -> dict[str, str]:
    environment = base_environment() | thread_variables(threads)
    environment.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))
    if compiles and "TORCHINDUCTOR_CACHE_DIR" not in environment:
        folder = compile_cache(threads, devices)
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
        # Triton would write to the home folder, which a container's user may not have.
        environment.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))
    if "GENBENCH_IMAGE" in environment and platform.machine() == "x86_64":
        # An image's g++ has every instruction set, and Inductor takes half a minute to find that out.
        environment.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
    if not needs_hub:
        environment["HF_HUB_OFFLINE"] = "1"
    return environment


def hand_cache_to_its_owner() -> None:
    """In an image, root fills a cache that may be a folder of the host's user."""
    root = cache_root()
    if "GENBENCH_IMAGE" in os.environ and os.geteuid() == 0 and root.exists() and root.stat().st_uid != 0:
        # Other containers may be at work here: files come and go, and another user must keep its own.
        for folder, folders, files in os.walk(root):
            for path in (Path(folder, name) for name in (*folders, *files)):
                with suppress(OSError):
                    if path.lstat().st_uid == 0:
                        give_to_owner_of(root, path)
