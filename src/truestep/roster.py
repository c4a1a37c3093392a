"""Which models a server has, and their settings: from the command line, and from a TOML file.

The command line reads this before any heavy import.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, get_origin

from truestep.config import EngineConfig, Limits
from truestep.declarations import (
    Declaration,
    Settings,
    check_setting,
    declarations,
    flag,
    parse_duration,
    setting,
)
from truestep.errors import CheckpointError, ConfigError
from truestep.textfiles import read_toml

FILE_VERSION = 1
USUAL_KEEP_ALIVE = "5m"
# All models share the threads and the memory, so these cannot differ among them.
HOST_WIDE = ("threads", "isa", "max_memory", "max_memory_utilization")
# These describe one checkpoint, so they cannot be given to several.
ONE_MODEL_ONLY = ("revision", "adapter_path", "lora_modules", "discover_encoders")


@dataclass(frozen=True, kw_only=True)
class RosterSettings(Settings):
    models_file: str | None = setting(
        None, "A TOML file of models, with their settings and aliases.", "Model"
    )
    keep_alive: str | None = setting(
        None,
        "Unload a model idle this long: seconds, or like 1h30m; -1 never. "
        f"Default: {USUAL_KEEP_ALIVE}, but a lone model stays.",
        "Model",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep_alive is not None:
            parse_duration(self.keep_alive, "--keep-alive")


@dataclass(frozen=True, kw_only=True)
class RosterEntry:
    name: str
    config: EngineConfig
    aliases: Sequence[str] = ()
    keep_alive: float | None = None  # seconds, if it was given
    own_settings: frozenset[str] = frozenset()  # those from its table; the others are every model's


def read_roster(
    models: Sequence[str], settings: RosterSettings, shared: Mapping[str, Any], served_name: str | None = None
) -> list[RosterEntry]:
    """`shared` holds fields of `EngineConfig` and `Limits`. A model's table overrides them."""
    tables = [(served_name or model, {"model": model}, None) for model in models]
    listed = [] if settings.models_file is None else list(_read_tables(settings.models_file))
    if not tables and not listed:
        raise ConfigError("name a MODEL to serve, or list some in --models-file")
    if served_name and (listed or len(tables) > 1):
        raise ConfigError("--served-model-name is for a lone MODEL: name several in --models-file")
    for name in ONE_MODEL_ONLY if len(tables) + len(listed) > 1 else ():
        if shared.get(name):
            advice = "" if name == "discover_encoders" else f": give it as {name} in --models-file"
            raise ConfigError(f"{flag(name)} is for one model, and there are several{advice}")
    entries = []
    for name, table, where in (*tables, *listed):
        with blaming(where):
            entries.append(_entry(name, table, shared, settings.keep_alive))
    _check_names(entries)
    return entries


@contextmanager
def blaming(subject: str | None) -> Iterator[None]:
    """Say which of several models an error is about."""
    try:
        yield
    except (ConfigError, CheckpointError) as error:
        if subject is None:
            raise
        raise type(error)(f"{subject}: {error}") from error


def _entry(name: str, table: Mapping[str, Any], shared: Mapping[str, Any], keep_alive: object) -> RosterEntry:
    values = {"model": name, **shared, **table}
    aliases, keep_alive = values.pop("aliases", ()), values.pop("keep_alive", keep_alive)
    limits = Limits(**{key: values.pop(key) for key in declarations(Limits) if key in values})
    return RosterEntry(
        name=name,
        config=EngineConfig(**values, limits=limits),
        aliases=aliases,
        keep_alive=None if keep_alive is None else parse_duration(keep_alive, "keep_alive"),
        own_settings=frozenset(table),
    )


def _check_names(entries: Sequence[RosterEntry]) -> None:
    meanings: dict[str, str] = {}
    for entry in entries:
        names = [(entry.name, "a served model's name")]
        names += [(alias, f"an alias of {entry.name}") for alias in entry.aliases]
        names += [
            (name, f"an adapter of {entry.name} (--lora-modules)") for name in entry.config.lora_modules
        ]
        for name, meaning in names:
            if not name:
                raise ConfigError(f"{meaning} is empty")
            if name in meanings:
                raise ConfigError(f"{name!r} is given twice: as {meanings[name]}, and as {meaning}")
            meanings[name] = meaning


def _read_tables(path: str) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each model's name, its checked table, and where that is."""
    file = read_toml(path)
    version = file.pop("version", None)
    if type(version) is not int:
        raise ConfigError(f"{path} must start with `version = {FILE_VERSION}`")
    if version != FILE_VERSION:
        raise ConfigError(f"{path} has version {version}, but this truestep reads version {FILE_VERSION}")
    tables = file.pop("models", None)
    if file:
        raise ConfigError(f"{path} has the unknown key {next(iter(file))!r}; it takes version and models")
    if not (isinstance(tables, dict) and tables and all(isinstance(x, dict) for x in tables.values())):
        raise ConfigError(f"{path} must have a table for each model, like [models.chat]")
    for name, table in tables.items():
        where = f"the model {name!r} in {path}"
        with blaming(where):
            checked = {key: _checked(key, value) for key, value in table.items()}
        yield name, checked, where


def _checked(key: str, value: Any) -> Any:
    known = {**declarations(EngineConfig), **declarations(Limits)}
    if key in HOST_WIDE:
        raise ConfigError(f"{key} is shared by all models: give it as {flag(key)}")
    if key in known:
        return check_setting.declared(known[key], _typed(key, _container(known[key]), value))
    own = {"model": str, "aliases": Sequence, "keep_alive": None}
    if key in own:
        return _typed(key, own[key], value)
    if meant := get_close_matches(key, [*known, *own], 1):
        raise ConfigError(f"the key {key!r} is unknown: did you mean {meant[0]}?")
    if isinstance(value, dict):
        raise ConfigError(f'the key {key!r} is unknown. A name with a dot needs quotes: [models."a.b"]')
    raise ConfigError(f"the key {key!r} is unknown: see the model's flags in `truestep serve --help`")


def _container(declared: Declaration) -> Any:
    return get_origin(declared.kind) or declared.kind


def _typed(key: str, kind: Any, value: Any) -> Any:
    """The types that declarations leave to the command line's parser."""
    if kind is str and not isinstance(value, str):
        raise check_setting.error(key, "a string", value)
    if kind is dict and not isinstance(value, dict):
        raise check_setting.error(key, "a table", value)
    if kind is Mapping and not (isinstance(value, dict) and all(isinstance(x, str) for x in value.values())):
        raise check_setting.error(key, "a table of strings", value)
    if kind is Sequence:
        if not isinstance(value, list) or not all(type(item) in (str, int) for item in value):
            raise check_setting.error(key, "a list of strings", value)
        return tuple(map(str, value))
    return value
