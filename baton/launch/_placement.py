"""Places a blueprint's members on Ray, and takes them down in order."""

import contextlib
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError

from baton.core._errors import StartupError
from baton.launch._actors import MemberActor
from baton.launch._members import Blueprint

_STOP_MARGIN_S = 5
_CONTROLLER = "controller-0"


class Placement:
    def __init__(self, blueprint: Blueprint) -> None:
        self._shutdown_timeout_s = blueprint.settings.shutdown_timeout
        builders: dict[str, Any] = {node.id: partial(blueprint.build_node, node) for node in blueprint.plan.nodes}
        builders[_CONTROLLER] = blueprint.build_front
        # Baton divides the cores itself, and more nodes than cores may share them.
        actor: Any = ray.remote(num_cpus=0, max_restarts=-1)(MemberActor)
        prefix = blueprint.settings.cluster_name
        self._actors = {name: actor.options(name=f"{prefix}-{name}").remote(build) for name, build in builders.items()}

    def wait_until_started(self) -> None:
        pending = {actor.started.remote(): name for name, actor in self._actors.items()}
        while pending:
            for done in ray.wait(list(pending), timeout=0.2)[0]:
                name = pending.pop(done)
                try:
                    problem = ray.get(done)
                except RayError as error:
                    problem = "Its process died. The usual cause is too little memory: use fewer nodes or blocks."
                    raise StartupError(f"{name} did not start. {problem}") from error
                if problem:
                    raise StartupError(f"{name} did not start. {problem}")

    def drain(self) -> None:
        """Let the controller finish its requests, and then the nodes give up their leases."""
        self._stop([self._actors[_CONTROLLER]], self._shutdown_timeout_s + _STOP_MARGIN_S)
        self._stop([actor for name, actor in self._actors.items() if name != _CONTROLLER], _STOP_MARGIN_S)

    def _stop(self, actors: list[Any], timeout_s: float) -> None:
        with contextlib.suppress(RayError):
            ray.wait([actor.stop.remote() for actor in actors], num_returns=len(actors), timeout=timeout_s)
