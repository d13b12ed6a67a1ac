"""Reads a launch line or a config file that was written for vLLM. No message has a value that may be a secret."""

import difflib
import logging
import re
from collections import deque
from collections.abc import Collection, Mapping

import click

from baton.cli._secrets import CommandWithSecrets
from baton.cli._vllm_flags import NEEDLESS, REFUSED, RENAMED
from baton.cli._yaml_file import normal
from baton.core import StartupError

_FLAG = re.compile(r"--?[A-Za-z]")

_log = logging.getLogger(__name__)


def _by_name(table: Mapping[str, str]) -> dict[str, tuple[list[str], str]]:
    """Each flag's values, and the words about it."""
    entries = [(entry.partition("="), words) for words, flags in table.items() for entry in flags.split()]
    return {name: (values.split("|") if values else [], words) for (name, _, values), words in entries}


_NEEDLESS, _REFUSED = _by_name(NEEDLESS), _by_name(REFUSED)


class _Verdicts:
    """Gathers the flags that Baton does not take as they are, so that all can be named at once."""

    def __init__(self, own: Collection[str]) -> None:
        self._own = own
        self._notes: dict[str, list[str]] = {}
        self._refusals: dict[str, list[str]] = {}

    def keeps(self, name: str, value: object, shown: str) -> bool:
        needless, reason = _NEEDLESS.get(name, (None, ""))
        refused, advice = _REFUSED.get(name, ([], ""))
        if needless is not None and (needless in ([], ["*"], ["+"]) or value in needless):
            self._notes.setdefault(reason, []).append(shown)
        elif name in self._own and value not in refused:
            return True
        elif name.startswith("no-") and _is_vllms(name[3:]):
            self._notes.setdefault("it has no such switch", []).append(shown)
        else:
            self.refuse(shown, advice or self._guess(name))
        return False

    def refuse(self, shown: str, advice: str) -> None:
        self._refusals.setdefault(advice, []).append(shown)

    def announce(self, where: str) -> None:
        if self._refusals:
            lines = "".join(f"\n  {', '.join(flags)}: {advice}" for advice, flags in self._refusals.items())
            raise StartupError(f"Baton cannot honour these {where}:{lines}")
        for reason, flags in self._notes.items():
            _log.info("Baton does not need %s: %s", ", ".join(flags), reason)

    def _guess(self, name: str) -> str:
        close = difflib.get_close_matches(name, self._own, n=1, cutoff=0.85)
        return f"Did you mean --{close[0]}?" if close else "Baton has no such setting. --help lists those that it has."


class LaunchCommand(CommandWithSecrets):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        is_switch = {flag.lstrip("-"): each.is_flag for each in options for flag in each.opts + each.secondary_opts}
        try:
            return super().parse_args(ctx, _translate(args, is_switch))
        except StartupError as error:
            ctx.fail(str(error))


def _translate(args: list[str], is_switch: Mapping[str, bool]) -> list[str]:
    verdicts, words, kept = _Verdicts(is_switch), deque(args), list[str]()
    has_model = False
    while words and words[0] != "--":
        if not _FLAG.match(word := words.popleft()):
            kept.append(word)
            has_model = True
            continue
        shown, equals, value = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
        shown, *joined = shown.split()
        name = shown.lstrip("-").replace("_", "-").partition(".")[0]  # A dot leads to a key of its JSON.
        name = RENAMED.get(name, name)
        if joined or (name in _NEEDLESS and re.search(r"\s--", value)):  # What follows it would be lost.
            verdicts.refuse(shown, "More is quoted in the same argument. Make each flag and value one of its own.")
            continue
        values = [value] if equals else []
        if name in is_switch:
            takes_one, takes_more = not is_switch[name], has_model and name in ("served-model-name", "lora-modules")
        elif name in _NEEDLESS:
            takes_one, takes_more = bool(_NEEDLESS[name][0]), _NEEDLESS[name][0] == ["+"]
        else:
            takes_one = takes_more = False  # Its values are left, since the line will be refused.
        if takes_one and not values and words and (name in is_switch or not _FLAG.match(words[0])):
            values.append(words.popleft())
        while takes_more and words and not _FLAG.match(words[0]):
            values.append(words.popleft())
        if verdicts.keeps(name, values[0] if values else None, shown):
            flag = f"-{name}" if len(name) == 1 else f"--{name}"
            kept += [f"{flag}={each}" for each in values] or [flag]
            has_model |= name == "model"
    verdicts.announce("flags")
    return kept + list(words)


def without_vllms_keys(mapping: object, own: Collection[str], where: str) -> object:
    """What is left of a config file. A key that is not known to be vLLM's stays, to be checked as Baton's."""
    if not isinstance(mapping, dict):
        return mapping
    verdicts, kept = _Verdicts([name.replace("_", "-") for name in own]), {}
    for key, value in mapping.items():
        name = normal(str(key)).replace("_", "-")
        is_off = value in ("false", "") and name.replace("-", "_") not in own
        if (renamed := RENAMED.get(name, "")).replace("-", "_") in own:
            kept[renamed] = value
        elif not _is_vllms(name) or verdicts.keeps(f"no-{name}" if is_off else name, value, key):
            kept[key] = value
    verdicts.announce(f"keys of {where}")
    return kept


def _is_vllms(name: str) -> bool:
    return name in _NEEDLESS or name in _REFUSED
