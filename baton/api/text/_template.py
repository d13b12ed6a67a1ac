"""Turns a chat into the text of its prompt, and knows what the template expects the model to write."""

import inspect
from typing import Any

import jinja2
import msgspec

from baton.api.bodies import MAX_BODY_BYTES, ChatBody, Json, check_values
from baton.api.text._formats import GEMMA, GEMMA_RESULT, HARMONY, HARMONY_STOPS, THINK_TAGS, Thought
from baton.api.text._history import fitted_tools, fitted_turns
from baton.api.text._traits import HELLO, THINKING_SWITCHES, Traits
from baton.api.text._turns import turn_of
from baton.core import RequestError, StartupError, too_long

_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # It was trained on three.
_MAX_REREADS = 1 << 23  # This many take a template some seconds.


class ChatTemplate:
    def __init__(self, tokenizer: Any, text: str | None, max_model_len: int) -> None:
        """`tokenizer` is transformers'. `text` replaces its template."""
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        # These are transformers' own switches, one of which would let a client run a template of its own.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"} - {"documents"}
        self._needs_parts = False
        if text is not None:
            tokenizer.chat_template = text
            self._check_syntax()
        self._needs_parts = not self._shows_texts(as_parts=False) and self._shows_texts(as_parts=True)
        self._traits = Traits(self._apply, str(tokenizer.chat_template))
        self._thinks = self._traits.thought_format is not None
        self.call_format = self._traits.call_format
        self.thought_format = self._traits.thought_format or THINK_TAGS

    def ends_answer(self, token: str) -> bool:
        """Whether the template ends an answer with this token, which a checkpoint does not always list as an EOS."""
        if self.call_format is HARMONY:
            return token in HARMONY_STOPS
        return self._traits.after_answer.startswith(token) or (self.call_format is GEMMA and token == GEMMA_RESULT)

    def render(self, body: ChatBody) -> str:
        if not self._tokenizer.chat_template:
            message = "This model has no chat template. Use /v1/completions, or start Baton with --chat-template."
            raise RequestError(message, param="messages")
        if taken := self._reserved.intersection(body.chat_template_kwargs):
            raise RequestError(f"chat_template_kwargs may not set {min(taken)!r}.", param="chat_template_kwargs")
        # A template may write a variable in every turn, as many do `eos_token`.
        if len(msgspec.json.encode(body.chat_template_kwargs)) * len(body.messages) > MAX_BODY_BYTES:
            message = f"chat_template_kwargs, once for each message, is over the limit of {MAX_BODY_BYTES >> 20} MiB."
            raise RequestError(message, param="chat_template_kwargs")
        if body.continue_final_message and body.add_generation_prompt:
            message = "continue_final_message contradicts add_generation_prompt."
            raise RequestError(message, param="continue_final_message")
        texts = [call.function.arguments for message in body.messages for call in message.calls]
        if self._rereads(len(texts), len(body.messages)) > _MAX_REREADS:
            excess = f"its chat template cannot take {len(texts)} calls in {len(body.messages)} messages"
            raise too_long(self._max_model_len, excess, "messages")
        check_values(
            ",".join(text for text in texts if isinstance(text, str)).encode(), self._max_model_len, "messages"
        )
        turns, begun = list(map(turn_of, body.messages)), self._begun_thought(body)
        tools = [] if body.tool_choice == "none" else msgspec.to_builtins(body.tools)
        continues = body.continue_final_message and not begun
        starts_answer = body.add_generation_prompt is not False and not body.continue_final_message
        variables = self._effort_variables(body.reasoning_effort) | body.chat_template_kwargs
        try:
            text = self._apply(
                fitted_turns(turns[:-1] if begun else turns, tools, self._traits),
                tools=fitted_tools(tools, self._traits),
                add_generation_prompt=starts_answer or bool(begun),
                continue_final_message=continues,
                **variables,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            message = f"The chat template rejects the messages: {str(error)[:500]}"
            raise RequestError(message, param="messages") from error
        if begun:
            return self._without_empty_thought(text) + begun
        if body.reasoning_effort == "none" and starts_answer and self._thinks and not self._traits.has_thinking_switch:
            return self._without_empty_thought(text) + self.thought_format.empty
        return text

    def thought_after(self, body: ChatBody, prompt: str) -> Thought:
        """Whether the answer to `prompt` starts with a thought."""
        opener, closer, *_ = self.thought_format
        tail = prompt[-128:].rstrip()
        if begun := self._begun_thought(body):
            return Thought.NONE if closer in begun else Thought.OPEN
        if self._thinks and tail.endswith(opener):
            return Thought.OPEN
        # Harmony ends the user's turn as it ends a thought.
        has_thought = tail.endswith(self.thought_format.empty if self.call_format is HARMONY else closer)
        return Thought.OPTIONAL if self._thinks and not (has_thought or body.continue_final_message) else Thought.NONE

    def _rereads(self, calls: int, messages: int) -> int:
        """Harmony's template goes through the later messages at each call, and Gemma 4's the others at each message."""
        return {HARMONY: calls, GEMMA: messages}.get(self.call_format, 0) * (calls + messages)

    def _begun_thought(self, body: ChatBody) -> str:
        """The text of an answer to continue, if it starts with a thought. Templates would drop that, or close it."""
        if not (self._thinks and body.continue_final_message and body.messages[-1].role == "assistant"):
            return ""
        turn = turn_of(body.messages[-1])
        content: str = turn["content"].lstrip()
        if not content and "reasoning" in turn:
            return f"{self.thought_format.opener}{turn['reasoning']}"
        return content if content.startswith(self.thought_format.opener) else ""

    def _without_empty_thought(self, prompt: str) -> str:
        """Some templates end by opening a thought, or by writing an empty one."""
        start, found, rest = prompt.rpartition(self.thought_format.opener)
        return start if found and rest.strip() in ("", self.thought_format.closer) else prompt

    def _effort_variables(self, effort: str | None) -> Json:
        if not effort:
            return {}
        level = _HARMONY_EFFORTS.get(effort, effort) if self.call_format is HARMONY else effort
        return {"reasoning_effort": level} | dict.fromkeys(THINKING_SWITCHES, effort != "none")

    def _apply(self, turns: list[Json], /, **options: Any) -> str:
        turns = _in_parts(turns) if self._needs_parts else turns
        text: str = self._tokenizer.apply_chat_template(turns, tokenize=False, **options)
        return text

    def _shows_texts(self, *, as_parts: bool) -> bool:
        """A template that was written for images too may read content only as a list of parts."""
        turns = [{"role": role, "content": f"{role}_probe"} for role in ("user", "assistant")]
        try:
            text = self._apply(_in_parts(turns) if as_parts else turns)
        except Exception:
            return False
        return all(turn["content"] in text for turn in turns) and "'text'" not in text

    def _check_syntax(self) -> None:
        try:
            self._apply([HELLO])
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"--chat-template is not valid Jinja, at line {error.lineno}: {error}") from error
        except Exception:  # It may want other messages.
            return


def _in_parts(turns: list[Json]) -> list[Json]:
    return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
