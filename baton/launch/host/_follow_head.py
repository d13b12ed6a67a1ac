"""A joined host's dealings with its head: getting its config, and waiting for the turn to take a new one."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count

from baton.cluster import Network, NoAnswer, call_admin, saved_token
from baton.core import BatonError
from baton.launch._background import in_background
from baton.launch._join_config import VERSION, JoinConfig, installed_version
from baton.launch.etcd import HostRollout
from baton.launch.ssh import CHANGING
from baton.protocol import head_pb2, head_pb2_grpc

_ASK_AGAIN_S = 1.0
_WATCH_S = 2.0
_PREPARE_AGAIN_S = 30
_MOST_REFUSALS = 3  # A head that is just stopping looks like one that refuses.
_MOST_MISSES = 3  # The head may be only the first of all hosts to stop.
_PATIENT_TRIES = 30  # A head that starts with this host takes about this long.
_REMIND_EVERY = 60

_log = logging.getLogger(__name__)


def wait_for_head(network: Network, admins: list[str], *, for_version: bool) -> tuple[Network, head_pb2.Terms, str]:
    """Also return the address that has answered. `for_version` passes over those that run another version."""
    refusals = dict.fromkeys(admins, 0)
    for tries in count():
        trying = replace(network, token=network.token or saved_token())  # A head on this host may yet save one.
        for admin in admins:
            try:
                message = in_background(_get_terms(trying, admin)).result()
            except NoAnswer as error:
                refusals[admin] = refusals[admin] + 1 if error.is_refusal else 0
                if refusals[admin] == _MOST_REFUSALS:
                    raise
                if tries % _REMIND_EVERY == _PATIENT_TRIES:
                    _log.warning("%s", error)
                continue
            if message.version == VERSION or not for_version:
                return trying, message, admin
            if not tries % _REMIND_EVERY:
                _log.warning("%s runs Baton %s, so this host waits for a head of %s", admin, message.version, VERSION)
        if not tries:
            _log.info("Waiting for the head at %s", " or ".join(admins))
        time.sleep(_ASK_AGAIN_S)
    raise AssertionError


async def _get_terms(network: Network, head: str) -> head_pb2.Terms:
    request = head_pb2.TermsRequest()
    join_config: head_pb2.Terms = await call_admin(network, head, "GetTerms", request, head_pb2_grpc.HeadStub)
    return join_config


@dataclass
class HeadFollower:
    """It asks only the head, since another controller may still have the config of the head before it."""

    network: Network
    head: str
    known: JoinConfig
    rollout: HostRollout
    prepare: Callable[[JoinConfig], object]  # Fetches and checks what a start with that config needs.
    asked: threading.Event | None  # Under `baton launch`, which sets it when this host's own command has changed.
    is_outdated: bool = False
    _misses: int = 0

    @property
    def _is_asked(self) -> bool:
        return bool(self.asked and self.asked.is_set())

    async def run(self) -> None:
        """Return once the host should drain, and start afresh."""
        while not await self._until_turn():
            await self.rollout.update(wants="", problem="")
        _log.info(CHANGING)
        await self.rollout.leave()

    async def _until_turn(self) -> bool:
        """Return False if the head's config is this host's."""
        message = await self._poll()
        if not self._must_change(message):
            return False
        # From the start, since the hosts that wait keep the lock of one that could not start.
        turn = asyncio.create_task(self.rollout.take_turn())
        seen, retry_s = None, 0.0
        try:
            while not turn.done():
                if message and not self._must_change(message):
                    _log.info("The head has this host's settings again")
                    return False
                if message and (message != seen or (self.rollout.record.problem and time.monotonic() > retry_s)):
                    if await self._prepare(message, is_new=message != seen):
                        return True
                    seen, retry_s = message, time.monotonic() + _PREPARE_AGAIN_S
                message = await self._poll()
            turn.result()
            return True
        finally:
            turn.cancel()

    def _must_change(self, message: head_pb2.Terms | None) -> bool:
        if message is None:
            return False
        self.is_outdated = message.version != VERSION or not JoinConfig.from_message(message).matches(self.known)
        return self.is_outdated or self._is_asked

    async def _poll(self) -> head_pb2.Terms | None:
        await asyncio.sleep(_WATCH_S)
        try:
            message = await _get_terms(self.network, self.head)
        except BatonError as error:
            self._misses += 1
            if self._misses == _MOST_MISSES:
                _log.warning("This host goes on serving without its head. %s", error)
            return None
        if self._misses >= _MOST_MISSES:
            _log.info("The head is back")
        self._misses = 0
        return message

    async def _prepare(self, message: head_pb2.Terms, *, is_new: bool) -> bool:
        """Do all that can fail or take long while this host still serves. Return whether it must change at once."""
        if is_new:
            await self.rollout.update(wants="", problem="")
            if self.is_outdated:
                _log.info("The head has other settings. This host prepares for them, and serves until its turn")
        try:
            if message.version == VERSION:
                config = JoinConfig.from_message(message)
                if not self._is_asked:  # It would check the old command. `launch` has fetched the model.
                    await asyncio.to_thread(self.prepare, config)
                if config.etcd != self.known.etcd:
                    _log.warning("The head has another etcd, so the hosts cannot take turns, and all change now")
                    return True
                wants = config.fingerprint.generation
            elif installed_version() == message.version or self._is_asked:
                wants = f"{message.version}-"  # Only that version can read the rest.
            else:
                raise BatonError(
                    f"The head runs Baton {message.version}, and this host {VERSION}. Install the same, or replace it."
                )
        except Exception as error:  # Whatever it is, the host had better serve on.
            problem = str(error) if isinstance(error, BatonError) else repr(error)
            if problem != self.rollout.record.problem:
                _log.warning("This host cannot change, and goes on serving as it is. %s", problem)
            await self.rollout.update(problem=problem)
        else:
            await self.rollout.update(wants=wants, problem="")
        return False
