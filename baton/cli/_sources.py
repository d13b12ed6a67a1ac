"""Gathers settings from flags, BATON_* variables and a config file, in that order of strength."""

import difflib
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pydantic
import yaml

from baton.core._errors import StartupError
from baton.core._settings import NodeSettings, SchedulingSettings, choices_of, flag

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 64 << 10

ROLE_SETS = ("prefill_set", "decode_set")
_PREFIX = "BATON_"

SettingsT = TypeVar("SettingsT", bound=SchedulingSettings)

_log = logging.getLogger(__name__)


class _Given(NamedTuple):
    value: object
    origin: str  # Where the user wrote it, for error messages.


_Path = tuple[str, ...]  # A field's name, or a role's set and a field's name.


def load_settings(
    kind: type[SettingsT], flags: Mapping[str, object], variables: Mapping[str, str], config: Path | None = None
) -> SettingsT:
    """`flags` holds only those that were given."""
    entries = _from_file(kind, config) if config else []
    entries += _from_variables(kind, variables)
    entries += [(name, _Given(value, flag(name))) for name, value in flags.items()]
    given: dict[_Path, _Given] = {}
    for name, entry in entries:
        given |= _role_set(name, entry) if name in ROLE_SETS else {(name,): entry}
    values: dict[str, Any] = {}
    for path, entry in given.items():
        holder = values.setdefault(path[0], {}) if len(path) == 2 else values
        holder[path[-1]] = _match_choice(entry.value, choices_of(kind, path[-1]))
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        value, origin = given[tuple(map(str, first["loc"]))]
        shown = repr(value)[:100] if isinstance(value, str) else "not a single value"
        message = f"{origin} is {shown}. {first['msg']}."
        if isinstance(value, str) and value.startswith("tcp://"):
            message += " Kubernetes sets this for a Service named baton: set enableServiceLinks to false on the pod."
        raise StartupError(message) from None


def _normal(key: str) -> str:
    return key.strip().lstrip("-").lower().replace("-", "_").replace(" ", "_")


def _match_choice(value: object, choices: Collection[str]) -> object:
    return next((choice for choice in choices if isinstance(value, str) and _normal(choice) == _normal(value)), value)


def _field_name(key: object, known: Collection[str], where: str) -> str:
    if (name := _normal(str(key))) in known:
        return name
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    advice = (
        f"Did you mean {flag(close[0])[2:]}?" if close else f"They are: {', '.join(flag(each)[2:] for each in known)}."
    )
    raise StartupError(f"{str(key)[:100]!r} is not one of the settings of {where}. {advice}")


def _role_set(name: str, entry: _Given) -> dict[_Path, _Given]:
    """Read a mapping, a list of KEY=VALUE, or one string of them with commas or spaces between."""
    value, origin = entry
    items = value.replace(",", " ").split() if isinstance(value, str) else value
    if isinstance(items, list | tuple) and all(isinstance(item, str) and "=" in item for item in items):
        items = dict(item.split("=", 1) for item in items)
    if not isinstance(items, dict):
        raise StartupError(f"{origin} takes KEY=VALUE, as in num-blocks=22.")
    fields = NodeSettings.model_fields
    return {(name, _field_name(key, fields, origin)): _Given(each, f"{key} in {origin}") for key, each in items.items()}


def _from_variables(kind: type[SchedulingSettings], variables: Mapping[str, str]) -> list[tuple[str, _Given]]:
    entries = []
    for variable, value in variables.items():
        name = variable.removeprefix(_PREFIX).lower()
        if not variable.startswith(_PREFIX) or not value.strip() or name == "config":
            continue
        if name in kind.model_fields:
            entries.append((name, _Given(value.strip(), f"The variable {variable}")))
        elif close := difflib.get_close_matches(name, kind.model_fields, n=1, cutoff=0.75):
            raise StartupError(f"The variable {variable} is not a setting. Did you mean {_PREFIX}{close[0].upper()}?")
        else:  # Other programs, Kubernetes among them, set variables with this prefix.
            _log.warning("Ignoring the variable %s, which is not a setting", variable)
    return entries


class _Loader(yaml.BaseLoader):
    """Leaves every scalar a string, as a flag's value is, so that YAML makes no number of a revision like 0123."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := _normal(key.value) if isinstance(key.value, str) else None) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def _from_file(kind: type[SchedulingSettings], path: Path) -> list[tuple[str, _Given]]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_CONFIG_BYTES + 1)
        if len(raw) > MAX_CONFIG_BYTES:
            raise StartupError(f"{path} is over the limit of {MAX_CONFIG_BYTES >> 10} KiB for a config file.")
        content = yaml.load(raw, _Loader) or {}
    except OSError as error:
        raise StartupError(f"The config file {path} cannot be read: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise StartupError(f"{path}{line}: {error.problem}. Correct the YAML.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise StartupError(f"{path} is not YAML in UTF-8: {str(error).splitlines()[0]}.") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold lines of `key: value`, as in `decode: 2`.")
    entries = []
    for key, value in content.items():
        name = _field_name(key, ["version", *kind.model_fields], str(path))
        if name == "version" and value != str(CONFIG_VERSION):
            raise StartupError(f"{path} has a version that this release cannot read. It reads {CONFIG_VERSION}.")
        if name != "version" and value not in ("", "~", "null", "Null", "NULL"):
            entries.append((name, _Given(value, f"{key} in {path}")))
    return entries
