"""Runs an HTTP request from its body to its last event, whichever API it came by."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

from starlette.requests import Request
from starlette.responses import Response

from baton.api.bodies import Json
from baton.api.generation._choices import Delta, Generation
from baton.api.generation._job import Job, ServedModel
from baton.api.generation._translation import ByField, renamed
from baton.api.http import (
    BodyReader,
    EventStream,
    HeldBody,
    RequestLimiter,
    Resize,
    UntilHangUp,
    caller_of,
    json_response,
)
from baton.core import RequestError
from controller.output_queue import OutputQueue
from controller.server import Controller
from controller.telemetry import Caller


class Wording(Protocol):
    """Words one request's reply as JSON, or its stream as server-sent events."""

    def is_large(self, deltas: list[Delta] | None = None) -> bool:
        """Whether wording these deltas, or else the whole reply, would hold up other streams."""

    def whole(self) -> bytes: ...

    def events(self, deltas: list[Delta]) -> bytes: ...

    def last_events(self) -> bytes: ...

    def failure_events(self, error: RequestError) -> bytes: ...


MakeWording = Callable[[Job, ServedModel, str, Generation], Wording]  # The text is the request's id.


class Dialect(NamedTuple):
    """What one route does in its own way."""

    # From a body and the size of the largest decode pool. It runs on a thread.
    read: Callable[[ServedModel, bytes, int | None], tuple[Job, MakeWording]]
    names: ByField  # This API's names for the fields of a chat, where they differ.


class Pipeline:
    """All routes share one, and with it the limits on bodies and on requests in progress."""

    def __init__(self, controller: Controller, model: ServedModel) -> None:
        self.controller = controller
        self._model = model
        self._limiter = RequestLimiter(controller.identity.settings.max_num_queued_reqs)
        self._bodies = BodyReader()

    @property
    def model(self) -> ServedModel:
        """With the adapters that are loaded now."""
        if self._model.adapters is not self.controller.adapters:
            self._model = replace(self._model, adapters=self.controller.adapters)
        return self._model

    async def generate(self, dialect: Dialect, request: Request) -> Response:
        body = await self._bodies.read(request)
        return UntilHangUp(partial(self._admit, dialect, caller_of(request), body), ended=body.release)

    async def convert(self, answer: Callable[[ServedModel, bytes], Json], request: Request) -> Response:
        """Serve a route that needs no node. `answer` runs on a thread."""
        body = await self._bodies.read(request)
        return UntilHangUp(partial(self._convert, answer, body), ended=body.release)

    async def _convert(self, answer: Callable[[ServedModel, bytes], Json], body: HeldBody, _: EventStream) -> Response:
        with self._limiter.hold():
            return json_response(await body.parse(partial(answer, self.model)))

    async def _admit(self, dialect: Dialect, caller: Caller, body: HeldBody, stream: EventStream) -> Response | None:
        """Refuse before parsing, so that the excess of an overload costs next to nothing."""
        with self._limiter.hold() as resize:
            return await self._run(dialect, caller, body, stream, resize)

    async def _run(
        self, dialect: Dialect, caller: Caller, body: HeldBody, stream: EventStream, resize: Resize
    ) -> Response | None:
        controller, model = self.controller, self.model
        pool_tokens = controller.core.router.decode_capacity
        job, make_wording = await body.parse(lambda raw: dialect.read(model, raw, pool_tokens))
        body.discount(sum(len(request.prompt) for request in job.requests))
        resize(len(job.requests))
        pinned, queue = job.body.data_parallel_rank, OutputQueue()
        for request in job.requests[1:]:  # So that a list is refused whole, before any of it runs.
            controller.core.router.check(request, pinned)
        generation = Generation(job, model.tokenizer, controller, queue)
        wording = make_wording(job, model.for_reply(job.body), caller.request_id, generation)
        try:
            job = await model.checked(job)
            with ExitStack() as submitted:
                for index, request in enumerate(job.requests):
                    if index:
                        await asyncio.sleep(0)  # A long list takes turns with the running streams.
                    submitted.enter_context(controller.submit(request, job.choices, pinned, caller, queue))
                while generation.open_choices:
                    deltas = list(filter(None, map(generation.add, await queue.take())))
                    if len(job.requests) > 1:
                        resize(-(-generation.open_choices // job.choices))
                    if deltas and job.body.stream:
                        words = wording.events
                        await stream.send(
                            await asyncio.to_thread(words, deltas) if wording.is_large(deltas) else words(deltas)
                        )
        except RequestError as error:
            if not stream.started:
                raise renamed(error, dialect.names) from None
            await stream.fail(wording.failure_events(renamed(error, dialect.names)))
            return None
        if not job.body.stream:
            whole = await asyncio.to_thread(wording.whole) if wording.is_large() else wording.whole()
            return Response(whole, media_type="application/json")
        await stream.send(wording.last_events(), last=True)
        return None
