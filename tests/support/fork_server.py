"""Usage: fork_server.py SOCKET_FD MODULE...  Imports the modules, then forks a process for each request.

`Forked` is the other end. This file imports nothing heavy, since a supervisor loads it.
"""

import gc
import multiprocessing
import os
import runpy
import select
import site
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Client, Connection, wait
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path

WORKER = "genbench.runner.worker"
_PROGRAMS = (["-m", WORKER], ["-m", "genbench.runner.fork_server"])


def popen_through(choose_server):
    """A Popen that forks workers and their own fork server from the one at `choose_server()`, unless that is None."""

    class Popen(subprocess.Popen):
        def __new__(cls, args, *_, **options):
            server = isinstance(args, list) and args[2:4] in _PROGRAMS and choose_server()
            return Forked(server, args[3:-1], **options) if server else super().__new__(cls)

    return Popen


class Forked:
    """As much of Popen as the supervisor uses."""

    def __init__(self, server, program, *, pass_fds, stdout, env, **_):
        self._connection, self.returncode = Client(server), None
        self._connection.send((program, env, os.getcwd()))  # noqa: PTH109
        with Path(os.devnull).open("wb") as nowhere:
            for descriptor in (*pass_fds, (nowhere if stdout == subprocess.DEVNULL else stdout).fileno()):
                send_handle(self._connection, descriptor, None)
        self.pid = self._connection.recv()

    def wait(self, timeout=None):
        if self.returncode is None:
            if not self._connection.poll(timeout):
                raise subprocess.TimeoutExpired(WORKER, timeout)
            with self._connection:
                self.returncode = self._connection.recv()
        return self.returncode


def serve(listener, modules):
    """Until standard input ends. A server that nobody calls imports nothing."""
    gc.disable()
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        while modules:
            import_module(modules.pop(0))
        gc.freeze()
        with Connection(listener.accept()[0].detach()) as connection:
            multiprocessing.active_children()  # Reaps those that have ended.
            _fork(_attend, connection)


def _fork(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def _attend(connection):
    """The worker's parent: it passes on the exit code, and ends the worker if the supervisor goes first."""
    program, environment, folder = connection.recv()
    channel, log = recv_handle(connection), recv_handle(connection)
    worker = _fork(_work, connection, program, environment, folder, channel, log)
    # The supervisor learns of a death when the channel closes.
    os.close(channel)
    if connection in wait([connection, worker.sentinel]):
        worker.kill()
    worker.join()
    with suppress(ConnectionError):
        connection.send(worker.exitcode)


def _work(connection, program, environment, folder, channel, log):
    # The supervisor kills a worker by its group, so that must exist before it has the pid.
    os.setsid()
    with connection:
        connection.send(os.getpid())
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(folder)
    has_own_path = environment.get("PYTHONPATH") != os.environ.get("PYTHONPATH")
    os.environ.clear()
    os.environ.update(environment)
    # What starting Python and importing torch would have done with that environment.
    tempfile.tempdir = None
    if has_own_path:
        sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
        sys.modules.pop("sitecustomize", None)
        site.execsitecustomize()
    if threads := environment.get("OMP_NUM_THREADS"):
        set_threads = partial(import_module("torch").set_num_threads, int(threads))
        if program[0] == WORKER:
            set_threads()
        else:  # It starts threads, past which genbench's server would not fork.
            os.register_at_fork(after_in_child=set_threads)
    gc.enable()
    sys.argv = [*program, str(channel)]
    sys.modules.pop(program[0], None)  # It was imported for what it imports.
    runpy.run_module(program[0], run_name="__main__")


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
    os._exit(0)  # Or it would wait for its children, which end with their supervisors.
