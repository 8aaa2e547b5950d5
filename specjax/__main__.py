"""The `specjax` command, which picks one of the others. Each also runs as `python -m specjax.NAME`."""

import argparse
import importlib
import sys
from typing import NamedTuple

import specjax
from specjax.config import cli


class Command(NamedTuple):
    module: str
    summary: str


COMMANDS = {
    "serve": Command("specjax.serve", "serve a model over HTTP"),
    "train": Command("specjax.train", "train a drafter for a target"),
    "check": Command("specjax.check", "check that speculation changes no output on this hardware"),
    "bench": Command("specjax.bench.__main__", "measure speed and acceptance"),
    "compile": Command("specjax.compile.__main__", "size a model for a TPU that is not there"),
    "report": Command("specjax.report.__main__", "try this machine's chip, and write a report to send us"),
}


def main() -> None:
    summaries = "\n".join(f"  {name:9}{command.summary}" for name, command in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="specjax",
        usage="%(prog)s COMMAND [flags]",
        description=f"Speculative decoding for LLMs in JAX.\n\ncommands:\n{summaries}",
        epilog="`specjax COMMAND --help` lists a command's flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"specjax {specjax.__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    if len(sys.argv) < 2:
        parser.exit(2, parser.format_help())
    name = sys.argv[1]
    if name not in COMMANDS and name not in ("-h", "--help", "--version"):
        parser.error(f"the first word must be one of {', '.join(COMMANDS)}")
    parser.parse_args([name])
    del sys.argv[1]
    cli.run(lambda: importlib.import_module(COMMANDS[name].module).main())


if __name__ == "__main__":
    main()
