"""Finds the draft model of --speculative-config, and checks that its tokens are the model's."""

import filecmp
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from baton.core import StartupError
from baton.launch._download import find_model, name_for_others, spec_at_hand
from baton.launch._other_tokenizer import read_tokens
from baton.models import ModelSpec
from baton.settings import Settings


class DraftModel(NamedTuple):
    """No answer depends on it, so it is no part of the fingerprint, and hosts need not have the same commit of it."""

    name: str
    folder: Path
    spec: ModelSpec

    @classmethod
    def find(cls, settings: Settings, *, needs_weights: bool = False, model: Path | None = None) -> Self | None:
        """With the `model`'s folder, refuse another vocabulary."""
        if not ((speculation := settings.speculation) and (name := speculation.model)):
            return None
        with blaming_draft(name):
            folder, spec = find_model(name, speculation.revision, needs_weights=needs_weights, for_chat=False)
            if model:
                _check_tokens(folder / "tokenizer.json", model / "tokenizer.json")
        return cls(name, folder, spec)

    def check_config(self) -> None:
        """The host has sized its pools by it."""
        now = ModelSpec.read(self.folder)
        if (now.vocab_size, now.kv_shape("float32")) != (self.spec.vocab_size, self.spec.kv_shape("float32")):
            raise StartupError(f"{self.folder} has changed since this host started. Put it back, or restart the host.")


def vet_with_draft(settings: Settings, plan: Callable[..., object], folder: Path, spec: ModelSpec) -> None:
    """Refuse a pair of models that cannot run, before the weights of either are downloaded."""
    draft = DraftModel.find(settings, model=folder)
    plan(spec, draft=draft and draft.spec)


def draft_spec_at_hand(settings: Settings) -> ModelSpec | None:
    if not ((speculation := settings.speculation) and speculation.model):
        return None
    with blaming_draft(speculation.model):
        return spec_at_hand(speculation.model, speculation.revision)


def with_draft_folder(settings: Settings, draft: DraftModel | None) -> Settings:
    """Other hosts do not have this one's working directory."""
    if not (draft and settings.speculation):
        return settings
    speculation = settings.speculation.model_copy(update={"model": name_for_others(draft.name)})
    return settings.model_copy(update={"speculative_config": speculation})


@contextmanager
def blaming_draft(name: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        cause = str(error).replace("--revision", '"revision"')
        raise StartupError(f"The draft model {name} of --speculative-config cannot be used. {cause}") from error


def _check_tokens(drafts: Path, models: Path) -> None:
    """Added tokens may differ, since a fine-tune often renames spare ones."""
    if filecmp.cmp(drafts, models, shallow=False):
        return
    (own, own_added), (other, other_added) = read_tokens(drafts), read_tokens(models)
    for token in sorted((own.keys() | other.keys()) - own_added - other_added):
        if own.get(token) != other.get(token):
            raise StartupError(
                f"It has another vocabulary: its token {token} is {own.get(token)!r}, and the model's is "
                f"{other.get(token)!r}. Use a draft model with the model's tokenizer, or the method ngram."
            )
