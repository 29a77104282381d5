"""`serve --config`: any flag by its name, `models` with options for each, and `users`.

The file is read as YAML's nodes, which know their lines. A value is parsed as its flag's would be,
so a key such as 0123 or a user called no stays as it was typed.
"""

import difflib
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import typer
import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from warmline.cli.flags import options_from_flags
from warmline.errors import InputError
from warmline.runtime.option_values import parse_duration, parse_size
from warmline.runtime.options import Options
from warmline.system.text_files import read_text

if TYPE_CHECKING:
    from warmline.server.catalog import ServedModel

_OPTIONS = {option.name for option in fields(Options)}
_SHARED_OPTIONS = {"state_dir", "disk_cache_bytes"}  # which can't differ between models
_FIRST_MODELS_OPTIONS = ("lora_modules", "revision", "tokenizer", "chat_template", "mmproj")
_JSON_OPTIONS = ("speculative_config", "override_generation_config")
_PARSERS = {"keep_alive": parse_duration, "response_ttl": parse_duration, "max_memory": parse_size}


class ModelEntry(NamedTuple):
    source: str
    names: list[str]
    flags: dict[str, Any]
    keep_alive: float | None = None


class UserEntry(NamedTuple):
    name: str
    keys: list[str]
    is_admin: bool


@dataclass
class ConfigFile:
    models: list[ModelEntry] = field(default_factory=list)
    users: list[UserEntry] = field(default_factory=list)


def apply_config_file(context: typer.Context, path: Path | None) -> Path | None:
    """Its flags become the defaults, so the command line overrides them."""
    if path:
        context.default_map, context.obj = _Reader(context, path).read()
    return path


def served_models(
    sources: list[str], first_names: list[str], file: ConfigFile, options: Options
) -> tuple[list["ServedModel"], Options]:
    """And the options of any others. Flags that suit only one model go to the first."""
    from warmline.server.catalog import ServedModel  # slow to import

    entries = [*(ModelEntry(source, [source], {}) for source in sources), *file.models]
    reset: dict[str, Any] = dict.fromkeys(_FIRST_MODELS_OPTIONS)
    if options.speculative_model not in ("ngram", "none"):
        reset["speculative_model"] = Options.speculative_model
    common = replace(options, **reset)
    if not entries and (first_names or common != options):
        given = [name for name in reset if getattr(options, name)] or ["served_model_name"]
        raise InputError(f"--{given[0].replace('_', '-')} is for one model, so name the model")
    return [
        ServedModel(
            entry.source,
            entry.names if index else first_names or entry.names,
            options_from_flags(entry.flags, common if index else options),
            entry.keep_alive,
        )
        for index, entry in enumerate(entries)
    ], common


class _Reader:
    def __init__(self, context: typer.Context, path: Path) -> None:
        self._context, self._path = context, path
        self._flags = {str(p.name): p for p in context.command.params if p.name != "config"}

    def read(self) -> tuple[dict[str, Any], ConfigFile]:
        try:
            root = yaml.compose(read_text(self._path), yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:  # whose own message quotes the line, keys and all
            line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
            raise InputError(f"{self._path}{line} is not YAML: {error.problem}") from None
        except (yaml.YAMLError, RecursionError) as error:
            raise InputError(f"{self._path} is not YAML: {error}") from error
        given = self._settings(root, [*self._flags, "models", "users"]) if root else {}
        models, users = given.pop("models", None), given.pop("users", None)
        file = ConfigFile(
            [self._model(*entry) for entry in self._entries(models)],
            [self._user(*entry) for entry in self._entries(users)],
        )
        keys = [key for user in file.users for key in user.keys]
        if users and len(set(keys)) < len(keys):
            raise self._error(users, "two users have the same key")
        if users and not keys:
            raise self._error(users, "users is empty, which would leave the server open")
        return {name: self._value(name, node) for name, node in given.items()}, file

    def _model(self, name: str | None, node: Node) -> ModelEntry:
        if isinstance(node, ScalarNode) or (name and _is_null(node)):
            source = name if name and _is_null(node) else self._text(node)
            return ModelEntry(source, [name or source], {})
        own = ["model", "name", "served_model_name", "keep_alive"]
        given = self._settings(node, [*own, *_OPTIONS - _SHARED_OPTIONS])
        named = [given.pop(key) for key in ("name", "served_model_name") if key in given]
        names = [*filter(None, [name]), *(text for each in named for text in self._texts(each))]
        if not (names or "model" in given):
            raise self._error(node, "this entry needs a model")
        source = self._text(given.pop("model")) if "model" in given else names[0]
        flags = {key: self._value(key, value) for key, value in given.items()}
        stay = flags.pop("keep_alive", None)
        keep_alive = None if stay is None else parse_duration("keep_alive", stay)
        return ModelEntry(source, list(dict.fromkeys(names or [source])), flags, keep_alive)

    def _user(self, name: str | None, node: Node) -> UserEntry:
        spellings = ("key", "keys", "api_key")
        is_short = name and not isinstance(node, MappingNode)
        given = {"key": node} if is_short else self._settings(node, [*spellings, "name", "admin"])
        name = self._text(given["name"]) if "name" in given else name
        keys = [key for each in spellings if each in given for key in self._texts(given[each])]
        if not (name and name.isprintable() and keys):
            raise self._error(node, "a user needs a name and a key")
        admin = self._text(given["admin"]).lower() if "admin" in given else "false"
        if admin not in ("true", "false", "yes", "no"):
            raise self._error(given["admin"], f"admin must be true or false, not {admin!r:.80}")
        return UserEntry(name, keys, admin in ("true", "yes"))

    def _value(self, name: str, node: Node) -> Any:
        flag = self._flags[name]
        value: Any
        if isinstance(node, MappingNode) and name in _JSON_OPTIONS:
            with self._at(node):
                value = json.dumps(yaml.safe_load(yaml.serialize(node)), default=str)
        elif isinstance(node, MappingNode) and flag.multiple:
            value = [f"{self._text(key)}={self._text(each)}" for key, each in node.value]
        else:
            value = self._texts(node) if flag.multiple or flag.nargs < 0 else self._text(node)
        with self._at(node, f"{name}: "):
            value = flag.process_value(self._context, value)
        with self._at(node):
            if name in _PARSERS:
                _PARSERS[name](name, value)
            elif name in _OPTIONS - {"max_loras"}:  # which is checked against another
                options_from_flags({name: value})
        return value

    def _entries(self, node: Node | None) -> list[tuple[str | None, Node]]:
        """Of a list, or of a mapping by name."""
        if isinstance(node, MappingNode):
            return [(name, value) for name, _, value in self._pairs(node)]
        return [(None, item) for item in _items(node)] if node else []

    def _settings(self, node: Node, known: Collection[str]) -> dict[str, Node]:
        if not isinstance(node, MappingNode):
            raise self._error(node, "expected lines of the form name: value")
        found = {}
        for text, key, value in self._pairs(node):
            name = text.lstrip("-").replace("-", "_")
            if name in self._flags and name not in known:
                raise self._error(key, f"{text} is for the whole server, so put it at the top")
            if name not in known:
                (nearest,) = difflib.get_close_matches(name[:200], known, n=1, cutoff=0)
                nearest = nearest.replace("_", "-") if "-" in text else nearest
                raise self._error(
                    key, f"there is no setting {text!r:.80}; the nearest is {nearest}"
                )
            if name in found:
                raise self._error(key, f"{text} is given twice")
            if _is_null(value) or (name == "api_key" and not value.value):
                raise self._error(key, f"{text} has no value")
            found[name] = value
        return found

    def _pairs(self, node: MappingNode) -> Iterator[tuple[str, Node, Node]]:
        seen = set()
        for key, value in node.value:
            if (text := self._text(key)) in seen:
                raise self._error(key, f"{text} is given twice")
            seen.add(text)
            yield text, key, value

    def _texts(self, node: Node) -> list[str]:
        return [*map(self._text, _items(node))]

    def _text(self, node: Node) -> str:
        if not isinstance(node, ScalarNode) or _is_null(node) or not node.value:
            raise self._error(node, "expected one value")
        return str(node.value)

    @contextmanager
    def _at(self, node: Node, prefix: str = "") -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, typer.BadParameter, yaml.YAMLError) as error:
            raise self._error(node, f"{prefix}{error}") from error

    def _error(self, node: Node, problem: str) -> InputError:
        return InputError(f"{self._path}, line {node.start_mark.line + 1}: {problem}")


def _items(node: Node) -> list[Node]:
    return list(node.value) if isinstance(node, SequenceNode) else [node]


def _is_null(node: Node) -> bool:
    return node.tag.endswith(":null")
