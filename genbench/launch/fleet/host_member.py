"""One engine's part in `genbench docker run --host`."""

import io
import tarfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from threading import Event

from docker.errors import DockerException, NotFound

from genbench.launch import lifecycle
from genbench.launch.engine import Engine, connect
from genbench.launch.fleet import members
from genbench.launch.fleet.hosts import Host, container_for
from genbench.launch.fleet.logs import LogReader
from genbench.launch.fleet.members import Member, Outcome
from genbench.launch.fleet.shipment import Shipment
from genbench.launch.request import Request, refuse
from genbench.report.codec import dump_report, load_report
from genbench.spec.errors import CannotStart

# While the log flows, the engine is seldom asked: an answer takes time from the benchmark.
_ASK_EVERY_S = 60
_RETRY_S = 2


class HostMember(Member):
    def __init__(
        self,
        host: Host,
        request: Request,
        shipment: Shipment,
        folder: Path,
        say: Callable[[str], None],
        engines: dict[str, str],
    ) -> None:
        """The hosts of one run share `engines`: each one's name, by its engine's id."""
        super().__init__(host.name, folder, say, shipment.report if request.command == "resume" else None)
        self._host, self._request, self._shipment, self._engines = host, request, shipment, engines
        self._container = lifecycle.new_name()

    def run(self, stop: Event) -> Outcome:
        engine, name = connect(self._host.url), self._container
        container = container_for(self._host, engine, self._request, self._shipment, self.say, refuse, probes=True)
        self._warn_of_a_shared_engine(engine)
        if stop.is_set():
            return Outcome(2, "it was not started.")
        try:
            with lifecycle.starting(engine, container, name):
                if self._shipment.report:
                    engine.api.put_archive(name, "/", _archive(self._shipment.report))
        except Exception:
            lifecycle.remove(engine, name, self.say)
            raise
        self.say(f"Started the container {name}.")
        log = LogReader(lambda: engine.api.logs(name, stream=True, follow=True), self.inbox, self.say)
        code, expects_report = self._follow(engine, log, stop), self._shipment.expects_report
        if self.finish_reading(log, code, expects_report=expects_report):
            self.say(f"The container is kept. {self._how_to_collect(engine)}")
        else:
            lifecycle.remove(engine, name, self.say)
        return self.explain_exit(code, log, expects_report=expects_report)

    def _warn_of_a_shared_engine(self, engine: Engine) -> None:
        """Docker's id lasts. Podman makes one up for each answer."""
        with suppress(DockerException, OSError, KeyError):
            if (first := self._engines.setdefault(engine.api.info()["ID"] or self.name, self.name)) != self.name:
                self.say(f"warning: its engine has the id of {first}'s. If they are one, the runs slow each other.")

    def _follow(self, engine: Engine, log: LogReader, stop: Event) -> int:
        asked_at = answered_at = time.monotonic()
        log.keep_reading()
        while not stop.wait(0.1):
            if time.monotonic() - asked_at < (_ASK_EVERY_S if log.is_reading else _RETRY_S):
                continue
            was_answering, asked_at = answered_at >= asked_at, time.monotonic()
            try:
                if (code := self._exit_code(engine)) is not None:
                    return code
                answered_at = time.monotonic()
                log.keep_reading()
            except (DockerException, OSError):
                if was_answering:
                    self.say(f"warning: the engine does not answer. Trying again for {members.PATIENCE_S} s.")
                if time.monotonic() - answered_at > members.PATIENCE_S:
                    raise self._lost(engine) from None
        return self._stop(engine, log)

    def _stop(self, engine: Engine, log: LogReader) -> int:
        def ends_within(seconds: float) -> bool:
            if log.ends_within(seconds):
                time.sleep(0.2)  # The engine learns of the exit a moment later.
            return self._exit_code(engine) is not None

        log.read_again()  # The connection may be dead, unnoticed.
        try:
            lifecycle.stop(engine, self._container, ends_within, self.say)
            code = self._exit_code(engine)
            if code is None:
                engine.api.kill(self._container)
            return 137 if code is None else code
        except (DockerException, OSError):
            raise self._lost(engine) from None

    def _exit_code(self, engine: Engine) -> int | None:
        try:
            state = engine.api.inspect_container(self._container)["State"]
        except NotFound:
            raise CannotStart("the container was removed from outside.") from None
        return int(state["ExitCode"]) if state["Status"] in ("exited", "dead", "stopped") else None

    def _lost(self, engine: Engine) -> CannotStart:
        advice = self._how_to_collect(engine)
        return CannotStart(f"the engine stopped answering, and the container may run on. {advice}")

    def _how_to_collect(self, engine: Engine) -> str:
        docker = engine.command
        return (
            f"`{docker} logs --follow {self._container} 2>&1 | genbench collect -` fetches its report, and "
            f"`{docker} rm --force {self._container}` removes it."
        )


def _archive(report: Path) -> bytes:
    # Not the file's bytes, which lack what its journal holds.
    content, buffer = dump_report(load_report(report)).encode(), io.BytesIO()
    inside = PurePosixPath(Shipment.place_of(report)).relative_to("/")
    folder, file = tarfile.TarInfo(str(inside.parent)), tarfile.TarInfo(str(inside))
    folder.type, folder.mode, file.mode, file.size = tarfile.DIRTYPE, 0o755, 0o644, len(content)
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(folder)
        archive.addfile(file, io.BytesIO(content))
    return buffer.getvalue()
