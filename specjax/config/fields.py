"""What a setting is: a dataclass field that knows its flags, its range, and how its value is written."""

import dataclasses
import enum
import json
import numbers
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from os import PathLike, fspath
from typing import Any, Self

from specjax.config.suggest import meant
from specjax.errors import ConfigError

AUTO = "auto"
TYPE_NAMES = {int: "an integer", float: "a number", bool: "true or false", str: "text"}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SPELLINGS = {  # other names of choices
    "float": "float32",
    "fp32": "float32",
    "bf16": "bfloat16",
    "half": "float16",
    "fp16": "float16",
    "mtp": "nextn",
    "warn": "warning",
    "trace": "debug",
    "fp8_e4m3": "fp8",
    "w8a8_fp8": "fp8",
    "w8a8_int8": "int8",
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
    "compressed_tensors": "compressed-tensors",
    "modelopt_fp8": "modelopt",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
    "modelopt_mxfp8": "modelopt",
}
_SUFFIXES = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_SUFFIXED = re.compile(r"(\d{1,10}(?:\.\d{1,10})?)([kmKM])")


class Form(enum.Enum):
    """How a setting's value may be written."""

    PLAIN = enum.auto()
    TOKENS = enum.auto()  # an integer, which flags and files may give as 32k or 32K
    TOKENS_OR_AUTO = enum.auto()  # the same, or `auto`, which vLLM also writes as -1
    JSON = enum.auto()  # a mapping or its JSON text; kept as text, so that settings stay hashable
    SEVERAL = enum.auto()  # one text, kept as it is, or several, kept as a tuple
    COMMAS = enum.auto()  # one text or several, kept as one with commas between them


def setting(
    default: Any,
    help: str,
    *aliases: str,
    choices: tuple[str, ...] = (),
    as_default: tuple[str, ...] = (),
    low: float = 1,
    high: float = 2**31 - 1,
    form: Form = Form.PLAIN,
    secret: bool = False,
    names_code: bool = False,
) -> Any:
    """A field with its help text, its other flag names, and its choices or numeric range.

    `as_default` lists the peers' choices that mean the default here. A `secret` is never shown. A setting that
    `names_code` has a module imported, so no config file may give it.
    """
    metadata = {
        "help": help,
        "aliases": aliases,
        "choices": choices,
        "as_default": as_default,
        "low": low,
        "high": high,
        "form": form,
        "names_code": names_code,
    }
    return dataclasses.field(default=default, repr=not secret, metadata=metadata)


def field_type(field: dataclasses.Field) -> type:
    """A setting's type, without the `| None`."""
    if field.metadata["form"] is Form.SEVERAL:
        return str
    alternatives = typing.get_args(field.type) or (field.type,)
    return typing.cast(type, alternatives[0])


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def flags_of(field: dataclasses.Field) -> tuple[str, ...]:
    """A setting's own flag, and then its aliases."""
    return (flag_of(field.name), *field.metadata["aliases"])


@dataclass(frozen=True, kw_only=True)
class Checked:
    """A dataclass of `setting` fields, whose names, types and ranges are checked."""

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        for key in values:
            if key not in names:
                raise ConfigError(f"unknown setting {key}{cls._hint(str(key))}")
        return cls(**values)

    @classmethod
    def _hint(cls, key: str) -> str:
        """Aliases are no keywords, but lead to the setting that they stand for."""
        name_of = {flag: field.name for field in dataclasses.fields(cls) for flag in flags_of(field)}
        near = meant(flag_of(key), name_of)
        return f"; did you mean {name_of[near]}?" if near else ""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            self._resolve(field.name, field.default if value is None else checked(field, value))

    def _resolve(self, name: str, value: Any) -> None:
        """Sets a field while the frozen instance is being made."""
        object.__setattr__(self, name, value)


def from_text(field: dataclasses.Field, text: str) -> Any:
    """The value that a flag or a file spells so. Text that spells none is returned, for `checked` to name."""
    suffixed = _SUFFIXED.fullmatch(text)
    if suffixed and field.metadata["form"] in (Form.TOKENS, Form.TOKENS_OR_AUTO):
        return int(Decimal(suffixed[1]) * _SUFFIXES[suffixed[2]])
    return read_as(field_type(field), text)


def read_as(kind: type, text: str) -> Any:
    """The text as this type, or else as it is."""
    try:
        return _TRUTH[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        return text


def checked(field: dataclasses.Field, value: Any) -> Any:
    """The value as the setting keeps it, if it is of the right type and range."""
    if field.metadata["form"] is Form.JSON:
        return json.dumps(json_object(field.name, value))
    if field.metadata["form"] is Form.SEVERAL:
        texts = _texts(field.name, value)
        return texts if len(texts) > 1 else texts[0]
    if field.metadata["form"] is Form.COMMAS:
        return ",".join(_texts(field.name, value))
    if field.metadata["form"] is Form.TOKENS_OR_AUTO and str(value).lower() in (AUTO, "-1"):
        return AUTO

    kind = field_type(field)
    if isinstance(value, PathLike):
        value = fspath(value)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)  # NumPy's too
    if is_number and (kind is float or (kind is int and isinstance(value, numbers.Integral))):
        value = kind(value)
    if type(value) is not kind:
        raise ConfigError(f"{field.name} must be {TYPE_NAMES[kind]}, got {value!r}")
    low = field.metadata["low"]
    high = field.metadata["high"]
    if kind in (int, float) and not low <= value <= high:
        raise ConfigError(f"{field.name} must be between {low} and {high}, got {value}")
    return _choice(field, str(value)) if field.metadata["choices"] else value


def json_object(name: str, value: Any) -> dict[str, Any]:
    """A new dict from a mapping or from JSON text. `name` is the setting or flag that errors speak of."""
    try:
        if isinstance(value, Mapping):
            value = json.dumps(dict(value))
        if isinstance(value, str):
            value = json.loads(value, parse_constant=_refuse_constant)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{name} must be a JSON object")
    return value


def _refuse_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not a number")


def _texts(name: str, value: Any) -> tuple[str, ...]:
    """One text or a list of them, without repeats."""
    if isinstance(value, PathLike):
        value = fspath(value)
    texts = value if isinstance(value, list | tuple) else [value]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise ConfigError(f"{name} must be text, or a list of texts")  # without the value, which may be a secret
    return tuple(dict.fromkeys(texts))


def _choice(field: dataclasses.Field, value: str) -> str:
    choices = field.metadata["choices"]
    spelled = _SPELLINGS.get(value.lower(), value.lower())
    if spelled in field.metadata["as_default"]:
        return str(field.default)
    for choice in choices:
        if choice.lower() == spelled:
            return choice
    raise ConfigError(f"{field.name} {value} is not supported; choose from {', '.join(choices)}")
