"""A process that imports the libraries once and forks a worker for each request. `launch.ForkServer` is its other end.

It never opens a device, reads a model or computes, so a worker begins just where a new interpreter would be after its
imports. It sleeps until that worker ends.
"""

import ctypes
import gc
import json
import mmap
import os
import socket
import sys
from importlib import import_module
from pathlib import Path

import numpy as np

from genbench.runner import worker
from genbench.runner.launch import WORKER, command_for
from genbench.targets import TARGET_SPECS

_LONGEST_REQUEST = 2**16
# In an entry of /proc/PID/pagemap: the page is present, and it is a file's.
_PRESENT_FILE_PAGE = np.uint64(1 << 63 | 1 << 61)


def import_libraries(target: str) -> np.ndarray:
    """Only what every measuring worker imports, or its memory would count more. Returns the pages that this mapped."""
    TARGET_SPECS[target].prepare_imports()
    import_module("genbench.runner.session")
    # Collecting them in a worker would write to every object, and so copy it.
    gc.collect()
    gc.freeze()
    # OpenBLAS ends its threads at a fork, and starts them again when they are needed. Any other would just be lost.
    if os.fork() == 0:
        os._exit(0)
    os.wait()
    if len(list(Path("/proc/self/task").iterdir())) > 1:
        raise RuntimeError("a library started a thread as it was imported")
    return _resident_file_pages()


def _resident_file_pages() -> np.ndarray:
    """Their addresses."""
    found = []
    with Path("/proc/self/pagemap").open("rb") as pagemap:
        for span, permissions, _, _, inode, *_ in map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines()):
            if permissions.startswith(b"r") and int(inode):
                first, end = (int(each, 16) // mmap.PAGESIZE for each in span.split(b"-"))
                entries = np.frombuffer(os.pread(pagemap.fileno(), 8 * (end - first), 8 * first), np.uint64)
                found.append(first + np.flatnonzero(entries & _PRESENT_FILE_PAGE == _PRESENT_FILE_PAGE))
    return np.concatenate(found) * mmap.PAGESIZE


def serve(supervisor: socket.socket) -> int:
    """Returns only in a worker, with the descriptor of its channel."""
    while True:
        request, descriptors, *_ = socket.recv_fds(supervisor, _LONGEST_REQUEST, 3)
        if not request:
            os._exit(0)
        channel, output, status = descriptors
        if (pid := os.fork()) == 0:
            break
        # The supervisor learns of a death when the channel closes.
        os.close(channel)
        os.close(output)
        os.write(status, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os.close(status)
    supervisor.close()
    worker.tie_to_parent()
    # The supervisor kills a worker by its group, so that must exist before it has the pid.
    os.setsid()
    os.write(status, b"%d" % os.getpid())
    os.close(status)
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    os.close(output)
    for name, value in json.loads(request).items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value
    return channel


def main() -> None:
    worker.tie_to_parent()
    worker.collect_seldom()
    supervisor = socket.socket(fileno=int(sys.argv[2]))
    try:
        pages = import_libraries(sys.argv[1])
    except Exception as error:
        print(f"Each worker imports the libraries for itself, since {error!r}", file=sys.stderr, flush=True)
        os.execv(sys.executable, command_for(WORKER, str(serve(supervisor))))
    sys.stdout.flush()
    channel = serve(supervisor)
    # A fork leaves the libraries' code unmapped. It would be missing from the resident set, and slow the loading.
    for address in pages:
        ctypes.string_at(int(address), 1)
    worker.work(channel)


if __name__ == "__main__":
    main()
