"""The two ways to start a worker's process: as a new interpreter, or as a fork of one that has done the importing."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import wait
from typing import IO, Any

WORKER, FORK_SERVER = "genbench.runner.worker", "genbench.runner.fork_server"
# The libraries read these at each use. Any other variable they may read once, as they are imported.
_READ_LATE = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_LONGEST_NUMBER = 32


def command_for(module: str, *arguments: str) -> list[str]:
    # -P keeps the current folder off the import path.
    return [sys.executable, "-P", "-m", module, *arguments]


def spawn(
    module: str, *arguments: str, environment: Mapping[str, str], channel: socket.socket, output: IO[Any] | int | None
) -> "subprocess.Popen[bytes]":
    """Its last argument is the channel's descriptor."""
    return subprocess.Popen(
        command_for(module, *arguments, str(channel.fileno())),
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env=environment,
        pass_fds=[channel.fileno()],
        # Ctrl-C goes to the supervisor alone, and one kill takes the worker's compilers too.
        start_new_session=True,
    )


def kill_group(process: "subprocess.Popen[bytes] | Forked") -> int:
    """Returns its exit code."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.wait()


class ForkServer:
    """The supervisor's end of fork_server.py, which has one worker at a time. Neither making nor asking it waits."""

    def __init__(self, target: str, environment: Mapping[str, str], *, verbose: bool) -> None:
        self._imported_with = target, _read_early(environment)
        self._requests, theirs = _message_pair()
        output = sys.__stderr__ if verbose else subprocess.DEVNULL
        with theirs:
            self.process = spawn(FORK_SERVER, target, environment=environment, channel=theirs, output=output)

    def can_fork(self, target: str | None, environment: Mapping[str, str]) -> bool:
        """It never speaks, so there is something to read only if it has died."""
        return self._imported_with == (target, _read_early(environment)) and not wait([self._requests], 0)

    def fork(self, environment: Mapping[str, str], channel: socket.socket, output: IO[Any]) -> "Forked":
        status, theirs = _message_pair()
        request = json.dumps({name: environment.get(name) for name in _READ_LATE}).encode()
        with theirs, suppress(ConnectionError):  # If it has died, so has the worker.
            socket.send_fds(self._requests, [request], [channel.fileno(), output.fileno(), theirs.fileno()])
        return Forked(self.process, status)

    def close(self) -> None:
        kill_group(self.process)
        self._requests.close()


class Forked:
    """As much of Popen as the supervisor uses. `status` brings the worker's pid, and then its exit code."""

    def __init__(self, server: "subprocess.Popen[bytes]", status: socket.socket) -> None:
        self._server, self._status = server, status
        self._heard: list[int] = []

    @property
    def pid(self) -> int:
        """Until the worker exists, the server stands in for it."""
        if not self._heard and wait([self._status], 0):
            self._listen()
        return self._heard[0] if self._heard else self._server.pid

    def wait(self, timeout: float | None = None) -> int:
        while len(self._heard) < 2:
            if not wait([self._status], timeout):
                raise subprocess.TimeoutExpired(WORKER, timeout or 0)
            self._listen()
        self._status.close()
        return self._heard[1]

    def _listen(self) -> None:
        if message := self._status.recv(_LONGEST_NUMBER):
            self._heard.append(int(message))
        else:  # The server has died, and taken the worker along.
            self._heard = [(*self._heard, self._server.pid)[0], kill_group(self._server)]


def _read_early(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name not in _READ_LATE}


def _message_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_SEQPACKET)
