"""The shapes of OpenAI's replies, chunks and errors."""

import time
import uuid
from typing import Any

from baton.api._generation import Delta, Generation
from baton.api._job import Job
from baton.api._schema import StreamOptions
from baton.core._errors import RequestError

Json = dict[str, Any]


def error_body(error: RequestError) -> Json:
    kind = (
        "server_error"
        if error.status >= 500
        else "rate_limit_error"
        if error.status == 429
        else "invalid_request_error"
    )
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class Replies:
    """Words one request's reply, or its chunks."""

    def __init__(self, job: Job, model_name: str, generation: Generation) -> None:
        self._job = job
        self._generation = generation
        self._options = job.body.stream_options or StreamOptions()
        chat_object = "chat.completion.chunk" if job.body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if job.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if job.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }

    def whole(self) -> Json:
        choices = []
        for index, choice in enumerate(self._generation.best()):
            text = "".join(choice.pieces)
            chat = {"message": {"role": "assistant", "content": text, "refusal": None}}
            content: Json = chat if self._job.is_chat else {"text": text}
            choices.append(self._choice(index, content, choice.tokens, choice.finish_reason))
        return self._reply(choices, first=True) | {"usage": self._generation.usage()}

    def chunk(self, delta: Delta) -> Json:
        first = delta.position == 0
        chat = {"role": "assistant", "content": delta.text} if first else {"content": delta.text}
        content: Json = {"delta": chat} if self._job.is_chat else {"text": delta.text}
        chunk = self._reply([self._choice(delta.choice, content, [delta.token], delta.finish_reason)], first=first)
        if self._options.include_usage:
            chunk["usage"] = self._generation.usage() if self._options.continuous_usage_stats else None
        return chunk

    def last_chunks(self) -> list[Json]:
        return [self._head | {"choices": [], "usage": self._generation.usage()}] if self._options.include_usage else []

    def _choice(self, index: int, content: Json, tokens: list[int], finish_reason: str | None) -> Json:
        choice = {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}
        if self._job.body.return_token_ids:
            choice["token_ids"] = tokens
        return choice

    def _reply(self, choices: list[Json], *, first: bool) -> Json:
        reply: Json = {**self._head, "choices": choices}
        if first and self._job.body.return_token_ids:
            # Where vLLM puts them: on a chat's reply, but on a completion's choices.
            for holder in [reply] if self._job.is_chat else choices:
                holder["prompt_token_ids"] = self._job.request.prompt
        return reply
