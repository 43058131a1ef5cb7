"""Where settings come from: keyword arguments, then LEAKGUARD_* variables, then a YAML file."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from leakguard.settings.record import Settings, SettingsError, parse

PREFIX = "LEAKGUARD_"
MAX_FILE_BYTES = 64 << 10


@dataclass(frozen=True)
class CarriedSettings:
    """Settings as resolved in the user's process, for use in a worker or a restored run.

    Those have other variables, working directories and files, so nothing is looked up again,
    except for a variable that differs from what the user's process had.
    """

    keywords: dict[str, Any]
    variables: dict[str, str]
    inherited: dict[str, Any]

    @classmethod
    def capture(cls, keywords: Mapping[str, Any]) -> "CarriedSettings":
        keywords = dict(keywords)
        config = keywords.pop("config", None)
        variables = _variables()
        return cls(parse(keywords, "the arguments"), variables, _inherit(variables, config))

    def resolve(self) -> Settings:
        changed = dict(_variables().items() - self.variables.items())
        return Settings(**{**self.inherited, **_inherit(changed, None), **self.keywords})


def load_settings(**keywords: Any) -> Settings:
    return CarriedSettings.capture(keywords).resolve()


def _variables() -> dict[str, str]:
    return {
        name: value.strip()
        for name, value in os.environ.items()
        if name.startswith(PREFIX) and value.strip()
    }


def _inherit(variables: Mapping[str, str], config: object) -> dict[str, Any]:
    if config is None:
        config = variables.get(f"{PREFIX}CONFIG")
    values = {} if config is None else _read_file(config)
    for name, value in variables.items():
        if (key := name.removeprefix(PREFIX).lower()) != "config":
            values |= parse({key: value}, f"the variable {name}")
    return values


def _read_file(config: object) -> dict[str, Any]:
    if not isinstance(config, str | os.PathLike):
        raise SettingsError(f"leakguard: 'config' is the path of a YAML file, not {type(config)}.")
    path = os.path.expanduser(config)
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {MAX_FILE_BYTES >> 10} KiB")
        values = _plain_values(yaml.compose(_text(data), yaml.SafeLoader))
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise SettingsError(f"leakguard: cannot read the config file {path}: {error}") from None
    return parse(values, path)


def _text(data: bytes) -> str:
    """Text pasted from a web page has no-break spaces, which to YAML separate nothing."""
    text = yaml.reader.Reader(data).buffer.removesuffix("\0")
    return re.sub(r"(?m)(?:^|(?<=[:-]))[ \xa0]+|\xa0(?=#)", lambda gap: " " * len(gap[0]), text)


def _plain_values(root: yaml.Node | None) -> dict[str, Any]:
    """Values as typed. A YAML load would turn `off` into False and hide a repeated key."""
    if root is None or root.tag.endswith(":null"):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("it must hold lines such as `mode: observe`")
    values: dict[str, Any] = {}
    seen = set()
    for key_node, node in root.value:
        key = str(_scalar(key_node)).strip().lower().replace("-", "_")
        if key in seen:
            raise ValueError(f"{key!r} is set again on line {key_node.start_mark.line + 1}")
        seen.add(key)
        if isinstance(node, yaml.SequenceNode):
            values[key] = [text for item in node.value if (text := _scalar(item)) is not None]
        else:
            values[key] = _scalar(node)
    return values


def _scalar(node: yaml.Node) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError(f"line {node.start_mark.line + 1} is nested, and settings are not")
    return None if node.tag.endswith(":null") else str(node.value)
