"""Tables and files for the benchmarks."""

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from specjax.errors import ConfigError

VERSION = 1  # of the results that `--json` writes


def device_name() -> str:
    device = jax.devices()[0]
    return f"CPU ({os.cpu_count()} cores)" if device.platform == "cpu" else device.device_kind


def count(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def output_file(text: str) -> Path:
    """An argparse type, so that a path that cannot be written fails before the run and not after it."""
    path = Path(text).expanduser()
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text}")
    return path


def plot_file(text: str) -> Path:
    """An argparse type."""
    if not text.lower().endswith((".png", ".svg", ".pdf")):
        raise argparse.ArgumentTypeError(f"{text} must end in .png, .svg or .pdf")
    return output_file(text)


def spare_input(source: Path | None, *outputs: Path | None) -> None:
    if source and source.resolve() in [path.resolve() for path in outputs if path]:
        raise ConfigError(f"the results would overwrite {source}")


def write_json(path: Path | None, results: dict[str, Any]) -> None:
    if path:
        path.write_text(json.dumps({"version": VERSION} | results, indent=2) + "\n")


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    def cell(value: Any) -> str:
        text = "-" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)  # names come from users' files

    lines = [[cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *rest in lines:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]), flush=True)
