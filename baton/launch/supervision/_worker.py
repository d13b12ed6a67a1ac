"""One process of a member, as its host sees it."""

import contextlib
from concurrent.futures import Future, InvalidStateError

import psutil

from baton.launch._processes import status_of
from baton.launch.supervision._lifeline import Arrival, Order
from baton.launch.supervision._liveness import DIED, FROZE, Liveness

# Polls are counted, not seconds, so that a laptop that wakes from sleep does not find every member frozen.
_FROZEN_AFTER_POLLS = 40
_ABSENT_AFTER_POLLS = 240  # Until it reports, a process only starts Python and imports Ray.
# A start may be silent for minutes, since loading CUDA from a cold disk holds the GIL. So it is judged by its progress:
# it has hung if, in a quarter of an hour, what it holds and has read has not changed by so many bytes.
_HUNG_AFTER_POLLS = 1800
_PROGRESS_BYTES = 16 << 20


class Worker:
    def __init__(self, arrival: Future[Arrival]) -> None:
        self.liveness = Liveness("starting", pid=0)
        self._arrival = arrival
        self._silent_polls = self._idle_polls = self._loaded_bytes = 0

    @property
    def arrived(self) -> Arrival | None:
        arrival = self._arrival
        return arrival.result() if arrival.done() and not arrival.cancelled() and not arrival.exception() else None

    @property
    def is_no_show(self) -> bool:
        return not self.arrived and bool(self._why_absent())

    def never_comes(self, error: BaseException) -> None:
        """Any thread may call this. It is ignored once the process has reported."""
        with contextlib.suppress(InvalidStateError):
            self._arrival.set_exception(error)

    def listen(self) -> Liveness:
        """Take what it has said since the last call."""
        if arrived := self.arrived:
            self.liveness = self.liveness._replace(pid=arrived.process.pid)
            is_cut = False
            try:
                while arrived.connection.poll():
                    self.liveness, self._silent_polls = arrived.connection.recv(), 0
            except (EOFError, OSError):
                is_cut = True
            if (is_cut or self.has_died()) and not self.liveness.has_ended:
                self.liveness = self.liveness._replace(phase="failed", reason=DIED)
        return self.liveness

    def poll(self) -> Liveness:
        """Listen, and judge its silence."""
        self._silent_polls += 1
        if not self.listen().has_ended and (reason := self._fault() if self.liveness.pid else self._why_absent()):
            return self.liveness._replace(phase="failed", reason=reason)
        return self.liveness

    def order(self, order: Order, argument: object = "") -> None:
        if arrived := self.arrived:
            with contextlib.suppress(OSError):
                arrived.connection.send_bytes(order.value + f":{argument}".encode())

    def has_died(self) -> bool:
        return self._status() == psutil.STATUS_ZOMBIE

    def kill(self, *, has_failed: bool) -> None:
        """A sound process is left to Ray, which would report a kill as a crash, and else ends by itself."""
        self._arrival.cancel()
        if arrived := self.arrived:
            arrived.connection.close()
            if has_failed or self._status() == psutil.STATUS_STOPPED:
                with contextlib.suppress(psutil.Error):  # psutil spares a later process with the same id.
                    arrived.process.kill()

    def _why_absent(self) -> str | None:
        if self._arrival.done() and (error := self._arrival.exception()):
            last_line = (str(error).strip() or repr(error)).splitlines()[-1]
            return f"Ray could not create it ({last_line[:200].strip()})"
        return "its process did not report within 2 minutes" if self._silent_polls > _ABSENT_AFTER_POLLS else None

    def _fault(self) -> str | None:
        is_starting = self.liveness.phase == "starting"
        if is_starting and self._start_has_hung():
            return "its start made no progress for 15 minutes"
        may_be_loading = is_starting and self._status() != psutil.STATUS_STOPPED
        return FROZE if self._silent_polls > _FROZEN_AFTER_POLLS and not may_be_loading else None

    def _start_has_hung(self) -> bool:
        process = self._arrival.result().process
        self._idle_polls += 1
        with contextlib.suppress(psutil.Error):
            read = process.io_counters().read_chars if psutil.LINUX else 0
            loaded = process.memory_info().rss + read
            if abs(loaded - self._loaded_bytes) >= _PROGRESS_BYTES:
                self._idle_polls, self._loaded_bytes = 0, loaded
        return self._idle_polls > _HUNG_AFTER_POLLS

    def _status(self) -> str | None:
        return status_of(arrived.process) if (arrived := self.arrived) else None
