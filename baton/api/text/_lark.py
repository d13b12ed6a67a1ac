"""Writes the rules of a grammar in llguidance's Lark, for one tokenizer."""

import json

from baton.api.bodies import MAX_GRAMMAR_BYTES
from baton.api.text._answer_rule import Rule
from baton.api.text._formats import split_at_tags
from baton.api.text._tokenizer import Tokenizer
from baton.core import RequestError


class LarkWriter:
    """Its methods return expressions, and keep the rules that those refer to. TEXT is any text."""

    def __init__(self, tokenizer: Tokenizer, param: str) -> None:
        self.given: list[Rule] = []  # What the client wrote.
        self._tokenizer = tokenizer
        self._param = param
        self._size = 0
        self._rules = ["TEXT: /(?s:.*)/"]
        self._texts_until: dict[tuple[str, ...], str] = {}

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    @property
    def next_rule(self) -> str:
        """Its name, by which it can refer to itself."""
        return f"rule{len(self._rules)}"

    def rule(self, expression: str, options: str = "") -> str:
        name = self.next_rule
        self._size += len(expression)
        check_size(self._size, self._param)  # Early, since each parameter with a `$ref` may repeat its whole schema.
        self._rules.append(f"{name}{options}: {expression}")
        return name

    def matching(self, rule: Rule) -> str:
        self.given.append(rule)
        return self.rule("@clients" if isinstance(rule.source, str) else f"%json {json.dumps(rule.source)}")

    def text_until(self, *markers: str) -> str:
        """A marker counts whether it comes as its own token or is spelt out, as it does for the text's reader."""
        if markers not in self._texts_until:
            spelt = self.rule(f"TEXT ({' | '.join(map(literal, markers))})", "[lazy]")
            as_tokens = [f"TEXT {token}" for token in map(self.token, markers) if token]
            self._texts_until[markers] = f"({' | '.join([*as_tokens, spelt])})"
        return self._texts_until[markers]

    def marker(self, marker: str) -> str:
        return " ".join(self.token(part) or literal(part) for part in split_at_tags(marker))

    def token(self, marker: str) -> str | None:
        """llguidance matches an added token only by its id, and never by its text."""
        token, vocabulary = self._tokenizer.backend.token_to_id(marker), self._tokenizer.vocabulary
        if token is None or vocabulary is None or token >= vocabulary.vocab_size:
            return None
        return f"<[{token}]>" if vocabulary.is_special_token(token) else None


def check_size(size: int, param: str) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise RequestError(f"The schemas to enforce are over the limit of {MAX_GRAMMAR_BYTES >> 20} MiB.", param=param)


def literal(text: str) -> str:
    return json.dumps(text) if text else ""
