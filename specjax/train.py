"""`python -m specjax.train`: trains a drafter for a target, on your prompts and its answers or yours."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from specjax.config import cli
from specjax.config.fields import field_type, flag_of
from specjax.config.file import read_config
from specjax.config.parser import Parser, add_setting
from specjax.errors import ConfigError
from specjax.training.settings import TrainSettings


def parse(argv: Sequence[str] | None = None) -> TrainSettings:
    """The flags, then the config file, then the defaults."""
    description = "Trains or fine-tunes a drafter. The same command resumes a run that was stopped."
    parser = Parser("specjax train", "%(prog)s [flags]", description)
    parser.add_argument("--config", metavar="FILE", help="a YAML file of settings; flags beat it")
    for field in dataclasses.fields(TrainSettings):
        add_setting(parser, field, _help(field))
    args = vars(parser.parse_args(argv))
    config = args.pop("config")
    given = {name: value for name, value in args.items() if value is not None}
    stored = {} if config is None else _stored(config)
    return TrainSettings(**stored | given)


def _help(field: dataclasses.Field) -> str:
    if field.default in (None, "") or field_type(field) is bool:
        return field.metadata["help"]
    return f"{field.metadata['help']} (default: {field.default})"


def _stored(path: str) -> dict[str, Any]:
    fields = {flag_of(field.name): field for field in dataclasses.fields(TrainSettings)}
    values = read_config(path, fields)
    for name in values:
        if name.startswith("--"):  # the reader lets the flags of the server's peers by
            raise ConfigError(f"{path}: {name.removeprefix('--')} is not a setting of training")
    return values


def main() -> None:
    settings = parse()
    from specjax.training.loop import train  # takes seconds to import, which a bad flag should not wait for

    train(settings)


if __name__ == "__main__":
    cli.run(main)
