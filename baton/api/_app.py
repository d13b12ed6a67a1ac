"""The HTTP routes."""

import asyncio
import time
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from baton.api._generation import Generation
from baton.api._http import EventStream, UntilHangUp, error_response, json_response, read_body
from baton.api._job import ServedModel
from baton.api._replies import Json, Replies
from baton.api._schema import ChatBody, CompletionBody
from baton.core._errors import RequestError
from controller._controller import Controller

_Kind = type[ChatBody | CompletionBody]


def make_app(controller: Controller, model: ServedModel, max_requests: int) -> Starlette:
    api = _Api(controller, model, max_requests)
    routes = [
        Route("/v1/chat/completions", partial(api.complete, ChatBody), methods=["POST"]),
        Route("/v1/completions", partial(api.complete, CompletionBody), methods=["POST"]),
        Route("/v1/models", api.list_models),
        Route("/v1/models/{name:path}", api.get_model),
        Route("/health", api.health),
        Route("/live", api.live),
    ]
    kinds = RequestError, HTTPException, ClientDisconnect, Exception
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(kinds, _handle_error))


class _Api:
    def __init__(self, controller: Controller, model: ServedModel, max_requests: int) -> None:
        self._controller = controller
        self._model = model
        self._max_requests = max_requests
        self._in_progress = 0
        self._card: Json = {
            "id": model.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "baton",
            "max_model_len": model.max_model_len,
        }

    async def complete(self, kind: _Kind, request: Request) -> Response:
        return UntilHangUp(partial(self._admit, kind, await read_body(request)))

    async def list_models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def get_model(self, request: Request) -> Response:
        self._model.check_name(request.path_params["name"])
        return json_response(self._card)

    async def health(self, request: Request) -> Response:
        if not self._controller.healthy:
            raise RequestError("The cluster is not ready. `baton admin status` shows its nodes.", status=503)
        return json_response({"status": "ok"})

    async def live(self, request: Request) -> Response:
        return json_response({"status": "ok"})

    async def _admit(self, kind: _Kind, raw: bytes, stream: EventStream) -> Response | None:
        """Refuse before parsing, so that the excess of an overload costs next to nothing."""
        if self._in_progress >= self._max_requests:
            message = f"{self._max_requests} requests are in progress (--max-num-queued-reqs). Try again shortly."
            raise RequestError(message, status=429, code="rate_limit_exceeded")
        self._in_progress += 1
        try:
            return await self._generate(kind, raw, stream)
        finally:
            self._in_progress -= 1

    async def _generate(self, kind: _Kind, raw: bytes, stream: EventStream) -> Response | None:
        controller, model = self._controller, self._model
        job = await asyncio.to_thread(model.prepare, raw, kind, controller.core.router.decode_capacity)
        with controller.submit(job.request, job.choices, job.body.data_parallel_rank) as ticket:
            generation = Generation(job, model.tokenizer, controller, ticket)
            replies = Replies(job, model.name, generation)
            async for outputs in generation.batches():
                deltas = (delta for output in outputs if (delta := generation.add(output)))
                if chunks := [replies.chunk(delta) for delta in deltas if job.body.stream]:
                    await stream.send(chunks)
        if not job.body.stream:
            return json_response(replies.whole())
        await stream.send(replies.last_chunks(), last=True)
        return None


async def _handle_error(request: Request, error: Exception) -> Response:
    match error:
        case RequestError():
            return error_response(error)
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.url.path[:200]}"
            return error_response(RequestError(message, status=error.status_code))
        case ClientDisconnect():
            return error_response(RequestError("The client left before it had sent its body."))
    return error_response(RequestError("Baton has a fault. The server's log has the details.", status=500))
