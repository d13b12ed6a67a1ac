"""Keeps a live Ray actor for each member: it replaces those that die, hang or drain."""

import contextlib
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import psutil
import ray
from ray.exceptions import ActorUnavailableError, RayError

from baton.core._errors import StartupError
from baton.core._member import Restart
from baton.launch._actors import Liveness, Member, MemberActor
from baton.launch._members import Blueprint
from baton.launch._ray import check_raylet, head_is_up

# Polls are counted, not seconds, so that a laptop that wakes from sleep does not find every member frozen.
_FROZEN_AFTER_POLLS = 40
_STABLE_AFTER_S = 60  # A member that has run this long has its failures forgiven.
_LONGEST_DELAY_S = 60
_STOP_MARGIN_S = 5
_DIED = "its process died"

_log = logging.getLogger(__name__)

# Baton divides the cores itself, and more nodes than cores may share them. Ray's own restarts would neither back off
# nor tell the new incarnation what ended the last.
_Actor: Any = ray.remote(num_cpus=0, max_restarts=0)(MemberActor)


def next_restart(last: Restart | None, ended: Liveness, ran_s: float) -> Restart:
    """The first failure restarts at once. Each further one in a row doubles the wait."""
    failures = last.failures if last and ran_s < _STABLE_AFTER_S else 0
    failures += ended.phase == "failed"
    waits = ended.phase == "failed" and failures > 1
    return Restart(failures, ended.reason.rstrip("."), min(2 ** (failures - 2), _LONGEST_DELAY_S) if waits else 0)


class _Slot:
    """One member's place, and its current actor."""

    actor: Any
    _check: Any
    _liveness: Liveness
    _running_since_s: float

    def __init__(self, name: str, prefix: str, build: Callable[[Restart | None], Member]) -> None:
        self.name = name
        self._actor_name = f"{prefix}-{name}"
        self._build = build
        self._generation = 0
        self._place(None)

    def poll(self) -> Liveness:
        """Take the answer to the last check, if it has come, and ask again."""
        try:
            if ray.wait([self._check], timeout=0)[0]:
                check, self._check = self._check, self.actor.check.remote()
                self._liveness, self._silent_polls = cast(Liveness, ray.get(check)), 0
                if self._liveness.phase == "running":
                    self._running_since_s = self._running_since_s or time.monotonic()
                return self._liveness
        except ActorUnavailableError:
            pass
        except RayError:
            return self._liveness._replace(phase="failed", reason=_DIED)
        self._silent_polls += bool(self._liveness.pid)
        if self._silent_polls > _FROZEN_AFTER_POLLS:
            return self._liveness._replace(phase="failed", reason="its process stopped answering")
        return self._liveness

    def replace(self, ended: Liveness) -> None:
        _log.warning("Restarting %s, because %s", self.name, ended.reason)
        # Ray asks a worker to exit, which a frozen one cannot do.
        for process in psutil.Process().children(recursive=True):
            if process.pid == ended.pid:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        ray.kill(self.actor)
        ran_s = time.monotonic() - self._running_since_s if self._running_since_s else 0
        self._place(next_restart(self._restart, ended, ran_s))

    def _place(self, restart: Restart | None) -> None:
        self._generation += 1
        self._restart = restart
        self._liveness = Liveness("starting", pid=0)
        self._silent_polls = 0
        self._running_since_s = 0.0
        options = _Actor.options(name=f"{self._actor_name}-{self._generation}")
        self.actor = options.remote(self.name, partial(self._build, restart))
        self._check = self.actor.check.remote()


class Reconciler:
    def __init__(self, blueprint: Blueprint) -> None:
        self._settings = settings = blueprint.settings
        self._head_is_up = True
        prefix = settings.cluster_name
        self._nodes = [_Slot(node.id, prefix, partial(blueprint.build_node, node)) for node in blueprint.plan.nodes]
        self._controllers = [
            _Slot(f"controller-{index}", prefix, partial(blueprint.build_front, index))
            for index in range(settings.controllers)
        ]

    def have_started(self) -> bool:
        """A member that fails its first start would fail the next too, so that raises StartupError."""
        check_raylet()
        seen = {slot.name: slot.poll() for slot in self._nodes + self._controllers}
        for name, liveness in seen.items():
            if liveness.phase in ("failed", "drained"):
                advice = ". The usual cause is too little memory: use fewer nodes." * (liveness.reason == _DIED)
                raise StartupError(f"{name} did not start: {liveness.reason}{advice}")
        return all(liveness.phase == "running" for liveness in seen.values())

    def poll(self) -> None:
        check_raylet()
        head_was_up, self._head_is_up = self._head_is_up, head_is_up()
        if not self._head_is_up:
            if head_was_up:
                _log.warning("Ray's head is down. Serving goes on, but no member is replaced until `baton up` restarts")
            return
        for slot in self._nodes + self._controllers:
            if (liveness := slot.poll()).phase in ("failed", "drained"):
                slot.replace(liveness)

    def drain(self) -> None:
        """Let the controllers finish their requests, and then the nodes give up their leases."""
        for slots, timeout_s in (self._controllers, self._settings.shutdown_timeout), (self._nodes, 0):
            calls = [slot.actor.drain.remote() for slot in slots]
            deadline = time.monotonic() + timeout_s + _STOP_MARGIN_S
            # Polled, because a wait inside Ray would put off a signal's handler for a second.
            while ray.wait(calls, num_returns=len(calls), timeout=0)[1] and time.monotonic() < deadline:
                time.sleep(0.05)
