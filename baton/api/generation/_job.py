"""Checks a request body against the served model, and turns it into what the controller takes."""

import random
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, TypeVar, cast

from msgspec import Struct

from baton.api.bodies import (
    Body,
    ChatBody,
    CompletionBody,
    check_choices,
    check_length,
    check_load,
    longest_output,
    max_values,
    parse,
)
from baton.api.generation._grammar_checker import SchemaChecker, Trial
from baton.api.generation._token_rules import with_token_rules
from baton.api.text import (
    LLAMA_CALL_TOKEN,
    AnswerForm,
    Thought,
    Tokenizer,
    answer_rule,
    choose_tools,
    constrain,
    with_translation,
)
from baton.core import Grammar, Request, RequestError, Sampling, too_long
from baton.models import ModelSpec
from baton.protocol import Adapter
from baton.settings import Settings

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's, for completions only.
_MOST_NAMED = 20
_WITH_MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")

_BodyT = TypeVar("_BodyT", bound=Struct)


@dataclass(frozen=True)
class Job:
    body: Body
    requests: list[Request]  # One for each prompt.
    texts: list[str | None]  # The prompts that came as text, and are whole.
    stops: list[str]
    form: AnswerForm
    hidden_tokens: frozenset[int]  # Those that add no text.
    trial: Trial | None  # For `ServedModel.checked`, which must pass it before any request is submitted.
    is_chat: bool
    echoes: bool
    wants_tokens: bool  # With `max_tokens` 0, the nodes still make one, which is dropped.

    @property
    def choices(self) -> int:
        """How many are generated for each prompt, of which `body.n` are returned."""
        return self.body.best_of or self.body.n


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: Tokenizer
    vocab_size: int
    max_model_len: int
    eos_token_ids: frozenset[int]
    seeds: random.Random
    defaults: Sampling = field(default_factory=Sampling)
    checker: SchemaChecker = field(default_factory=SchemaChecker)
    aliases: tuple[str, ...] = ()
    ignores_unknown_fields: bool = False
    adapters: Mapping[str, Adapter] = field(default_factory=dict)  # By name, as they were when a request came.

    @classmethod
    def load(cls, settings: Settings, folder: Path, spec: ModelSpec, max_model_len: int, seeds: random.Random) -> Self:
        tokenizer = Tokenizer(folder, max_model_len, settings.chat_template)
        eos_token_ids = spec.eos_token_ids | tokenizer.eos_token_ids
        model = cls(settings.model, tokenizer, spec.vocab_size, max_model_len, eos_token_ids, seeds, spec.sampling)
        return model.configured(settings)

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases, *self.adapters

    def configured(self, settings: Settings) -> Self:
        names = settings.given_model_names or (self.name,)
        return replace(self, name=names[0], aliases=names[1:], ignores_unknown_fields=settings.ignore_unknown_fields)

    def parse(self, raw: bytes, kind: type[_BodyT]) -> _BodyT:
        return parse(raw, kind, self.max_model_len, ignores_unknown=self.ignores_unknown_fields)

    def check_name(self, name: str | None) -> None:
        if name and name not in self.names:
            known = ", ".join(map(repr, self.names[:_MOST_NAMED])) + " and more" * (len(self.names) > _MOST_NAMED)
            message = f"The model {name[:200]!r} does not exist. This server has {known}."
            raise RequestError(message, status=404, param="model", code="model_not_found")

    def for_reply(self, body: Body) -> Self:
        """A reply names its adapter."""
        return replace(self, name=body.model) if body.model and body.model in self.adapters else self

    def check_ids(self, ids: Collection[int], param: str) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocab_size:
                message = f"The token id {str(token)[:30]} is outside the vocabulary of {self.vocab_size}."
                raise RequestError(message, param=param)

    def prepare(self, raw: bytes, kind: type[ChatBody | CompletionBody], pool_tokens: int | None) -> Job:
        """This can take a while, and may run on any thread. `pool_tokens` is the size of the largest decode pool."""
        body = self.parse(raw, kind)
        self.check_name(body.model)
        self.check_ids(body.stop_token_ids, "stop_token_ids")
        end_ids = self._end_ids(body)
        stop_ids = frozenset(body.stop_token_ids) | (frozenset() if body.ignore_eos else end_ids)
        self.check_ids(body.allowed_token_ids or (), "allowed_token_ids")
        sampling = self._sampling(body, stop_ids)
        asked = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        kept = self._kept_tokens(body, asked, pool_tokens)
        if isinstance(body, ChatBody):
            check_choices(body, 1)
            param, given, (prompt, form) = "messages", [], self._chat_prompt(body, kept)
            prompts = [prompt]
        else:
            param, given, form = "prompt", _listed_prompts(body), AnswerForm()
            check_choices(body, len(given))
            prompts = self._completion_prompts(body, given, kept)
        constraint = constrain(answer_rule(body, self.max_model_len), form, self.tokenizer)
        if constraint and not end_ids:
            raise RequestError("This model has no EOS token with which to end the answer.", param=constraint.param)
        grammar = Grammar(constraint.lark, tuple(end_ids), constraint.param) if constraint else None
        sampling = with_token_rules(sampling, body, self.tokenizer, self.vocab_size, grammar.param if grammar else None)
        form = form._replace(is_free=constraint is None)
        echoes = isinstance(body, CompletionBody) and body.echo
        scores_prompt = (echoes and body.top_count is not None) or body.prompt_logprobs is not None
        adapter = self.adapters.get(body.model or "")
        requests = []
        for prompt in prompts:
            max_tokens = self._default_max_tokens(body, len(prompt), pool_tokens) if asked is None else asked
            check_length(body, len(prompt), max_tokens, self.max_model_len, param)
            self.check_ids(prompt, param)
            seeded = replace(sampling, seed=self.seeds.getrandbits(64) if body.seed is None else body.seed % 2**64)
            request = Request(
                prompt,
                max(1, max_tokens),
                seeded,
                stop_ids,
                body.cache_salt,
                grammar,
                scores_prompt,
                priority=body.priority,
                adapter=adapter.digest if adapter else "",
            )
            requests.append(replace(request, is_open_ended=True) if asked is None and param == "messages" else request)
        check_load(body, requests, echoes=echoes)
        return Job(
            body,
            requests,
            texts=[each if isinstance(each, str) and not kept else None for each in given],
            stops=[stop for stop in ([body.stop] if isinstance(body.stop, str) else body.stop) if stop],
            form=form,
            hidden_tokens=self._hidden_tokens(body, form),
            trial=Trial.of(constraint.rules) if constraint else None,
            is_chat=isinstance(body, ChatBody),
            echoes=echoes,
            wants_tokens=asked != 0,
        )

    async def checked(self, job: Job) -> Job:
        """Try the job's grammar apart from any node, and return the job with it in the form that nodes read."""
        grammar = job.requests[0].grammar
        if not (grammar and job.trial and (lark := await self.checker.check(job.trial))):
            return job
        grammar = grammar._replace(lark=with_translation(grammar.lark, lark))
        return replace(job, requests=[replace(request, grammar=grammar) for request in job.requests])

    def _end_ids(self, body: Body) -> frozenset[int]:
        own = self.tokenizer.answer_end_ids if isinstance(body, ChatBody) else ()
        return self.eos_token_ids.union(token for token in own if token < self.vocab_size)

    def _chat_prompt(self, body: ChatBody, kept: int | None) -> tuple[list[int], AnswerForm]:
        if len(body.messages) > self.max_model_len:
            raise too_long(self.max_model_len, f"the request has {len(body.messages)} messages", "messages")
        template, tools = self.tokenizer.template, choose_tools(body)
        text = template.render(body)
        prompt = self._encode(body, text, kept)
        end = self.tokenizer.decode(prompt[-128:]) if kept and body.truncation_side == "right" else text
        thought = template.thought_after(body, end)
        continues = body.continue_final_message and thought is not Thought.OPEN
        return prompt, AnswerForm(thought, tools, template.call_format, template.thought_format, continues)

    def _completion_prompts(self, body: Body, given: list[str | list[int]], kept: int | None) -> list[list[int]]:
        if len(given) > 1:
            self.tokenizer.check_size(sum(len(each) for each in given if isinstance(each, str)), "prompt")
        prompts, total, limit = [], 0, max_values(self.max_model_len)
        for each in given:
            if isinstance(each, str):
                each = self._encode(body, each, kept) if each else []
            elif kept:
                each = each[-kept:] if body.truncation_side == "left" else each[:kept]
            prompts.append(each)
            if (total := total + len(each)) > limit:
                excess = f"the prompts together are over the limit of {limit} for one request. Send fewer at once"
                raise too_long(self.max_model_len, excess, "prompt")
        return prompts

    def _encode(self, body: Body, text: str, kept: int | None) -> list[int]:
        is_chat = isinstance(body, ChatBody)
        param = "messages" if is_chat else "prompt"
        special = not is_chat if body.add_special_tokens is None else body.add_special_tokens
        if kept:
            return self.tokenizer.encode_truncated(text, kept, body.truncation_side, add_special_tokens=special)
        return self.tokenizer.encode(text, param=param, add_special_tokens=special)

    def _kept_tokens(self, body: Body, max_tokens: int | None, pool_tokens: int | None) -> int | None:
        """What `truncate_prompt_tokens` leaves of a prompt. A number that could never fit cuts nothing."""
        if (kept := body.truncate_prompt_tokens) != -1:
            return kept if kept and kept <= self.max_model_len else None
        output = max_tokens or (1 if isinstance(body, ChatBody) or max_tokens == 0 else _DEFAULT_COMPLETION_TOKENS)
        return max(1, self._longest_request(pool_tokens) - output)

    def _longest_request(self, pool_tokens: int | None) -> int:
        return min(self.max_model_len, (pool_tokens or self.max_model_len) + 1)

    def _default_max_tokens(self, body: Body, prompt_len: int, pool_tokens: int | None) -> int:
        if isinstance(body, ChatBody):
            room = self._longest_request(pool_tokens) - prompt_len
            return max(1, min(room, longest_output(body, 1)))
        return max(1, min(self.max_model_len - prompt_len, _DEFAULT_COMPLETION_TOKENS))

    def _sampling(self, body: Body, stop_ids: frozenset[int]) -> Sampling:
        if not all(key.isdecimal() and len(key) < 20 for key in body.logit_bias):
            raise RequestError("The keys of logit_bias must be token ids.", param="logit_bias")
        biases = {int(key): bias for key, bias in body.logit_bias.items()}
        self.check_ids(biases, "logit_bias")
        given = {name: value for name in _WITH_MODEL_DEFAULTS if (value := getattr(body, name)) is not None}
        own = replace(self.defaults, **given)
        return replace(
            own,
            top_p=own.top_p or 1.0,
            top_k=max(0, min(own.top_k, self.vocab_size)) if own.top_p else 1,  # A top_p of 0 keeps the best token.
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            logit_bias=tuple(biases.items()),
            min_tokens=body.min_tokens,
            barred_tokens=tuple(stop_ids) if body.min_tokens else (),
            wants_logprob=body.top_count is not None or (body.best_of or 0) > body.n,
            top_logprobs=body.most_top,
        )

    def _hidden_tokens(self, body: Body, form: AnswerForm) -> frozenset[int]:
        find = self.tokenizer.backend.token_to_id
        hidden = self.tokenizer.special_ids if body.skip_special_tokens else frozenset()
        if form.tools and (tag := find(LLAMA_CALL_TOKEN)) is not None:
            hidden |= {tag}
        return hidden.difference(map(find, form.markers)) if form.markers else hidden


def _listed_prompts(body: CompletionBody) -> list[str | list[int]]:
    kinds = {str} if isinstance(body.prompt, str) else set(map(type, body.prompt))
    if isinstance(body.prompt, str) or kinds <= {int}:
        return [cast("str | list[int]", body.prompt)]
    if int in kinds:
        raise RequestError("The prompt mixes token ids with strings or lists.", param="prompt")
    return cast("list[str | list[int]]", body.prompt)
