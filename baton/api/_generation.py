"""The one path that every token takes, whichever node made it: detokenise, check stops, count."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from baton.api._job import Job
from baton.api._text import Detokenizer, StopMatcher
from baton.api._tokenizer import Tokenizer
from baton.core._request import FinishReason
from controller._controller import Controller
from controller._ticket import Ticket
from controller._work import Output


class Delta(NamedTuple):
    """What one token adds to a choice."""

    choice: int
    position: int
    token: int
    text: str
    finish_reason: FinishReason | None


@dataclass
class Choice:
    detokenizer: Detokenizer
    stops: StopMatcher
    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    logprob: float = 0.0
    finish_reason: FinishReason | None = None


class Generation:
    def __init__(self, job: Job, tokenizer: Tokenizer, controller: Controller, ticket: Ticket) -> None:
        context = () if job.is_chat else job.request.prompt
        self._choices = [Choice(Detokenizer(tokenizer, context), StopMatcher(job.stops)) for _ in range(job.choices)]
        self._job = job
        self._controller = controller
        self._ticket = ticket
        self._open = job.choices
        self._completion_tokens = 0
        self._cached_tokens = 0

    async def batches(self) -> AsyncIterator[list[Output]]:
        """Yield outputs as they arrive, for `add`, until every choice has ended."""
        while self._open:
            yield await self._ticket.take()

    def add(self, output: Output) -> Delta | None:
        choice = self._choices[output.choice]
        if choice.finish_reason:  # It was on its way when a stop string ended the choice.
            return None
        text = "" if output.finish_reason == "stop" else choice.detokenizer.push(output.token)
        if output.finish_reason:
            text += choice.detokenizer.flush()
        text, stopped = choice.stops.push(text, last=bool(output.finish_reason))
        if stopped:
            self._controller.stop_choice(self._ticket, output.choice)
        choice.finish_reason = "stop" if stopped else output.finish_reason
        choice.tokens.append(output.token)
        choice.pieces.append(text)
        choice.logprob += output.logprob
        self._open -= bool(choice.finish_reason)
        self._completion_tokens += 1
        self._cached_tokens = output.cached_tokens
        return Delta(output.choice, len(choice.tokens) - 1, output.token, text, choice.finish_reason)

    def best(self) -> list[Choice]:
        """The `n` choices to return. `best_of` ranks them by logprob per token, as OpenAI does."""
        if self._job.choices == self._job.body.n:
            return self._choices
        return sorted(self._choices, key=lambda choice: -choice.logprob / len(choice.tokens))[: self._job.body.n]

    def usage(self) -> dict[str, Any]:
        prompt_tokens = len(self._job.request.prompt)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
