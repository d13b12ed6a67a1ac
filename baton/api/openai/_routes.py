"""The routes of completions and chats, and the smaller ones beside them."""

import time
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from baton.api.bodies import ChatBody, CompletionBody, Json
from baton.api.generation import Dialect, Pipeline
from baton.api.http import json_response
from baton.api.openai._replies import Replies
from baton.api.openai._token_routes import detokenize, tokenize


def openai_routes(pipeline: Pipeline) -> list[Route]:
    models = _Models(pipeline)
    return [
        Route("/v1/chat/completions", partial(pipeline.generate, _dialect(ChatBody)), methods=["POST"]),
        Route("/v1/completions", partial(pipeline.generate, _dialect(CompletionBody)), methods=["POST"]),
        Route("/tokenize", partial(pipeline.convert, tokenize), methods=["POST"]),
        Route("/detokenize", partial(pipeline.convert, detokenize), methods=["POST"]),
        Route("/v1/models", models.list_models),
        Route("/v1/models/{name:path}", models.get_model),
    ]


def _dialect(kind: type[ChatBody | CompletionBody]) -> Dialect:
    return Dialect(lambda model, raw, pool_tokens: (model.prepare(raw, kind, pool_tokens), Replies), names={})


class _Models:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._created = int(time.time())

    def _card(self, name: str) -> Json:
        """The length follows the pools, which change as hosts join and leave."""
        model, router = self._pipeline.model, self._pipeline.controller.core.router
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "baton",
            "max_model_len": router.longest_request(model.max_model_len),
        } | ({"parent": model.name} if name in model.adapters else {})

    async def list_models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._card, self._pipeline.model.names))})

    async def get_model(self, request: Request) -> Response:
        self._pipeline.model.check_name(name := request.path_params["name"])
        return json_response(self._card(name or self._pipeline.model.name))
