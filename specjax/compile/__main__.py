"""The command line of `python -m specjax.compile`."""

import logging
import os
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"  # before JAX is imported, or it would look for the TPU that libtpu suggests
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "0"  # a program for an absent chip cannot be read back

from specjax.bench import report
from specjax.compile.shapes import with_shapes
from specjax.compile.sizing import GIB, size
from specjax.compile.topology import has_compiler
from specjax.config import cli
from specjax.errors import ConfigError

_ONLY_LOWERED = (
    "The steps were only LOWERED, and the TPU's compiler may still refuse them.\n"
    "The scratch memory and the cache that fits are estimates, and the collectives lack those that the compiler adds."
)


def show(sized: dict[str, Any]) -> None:
    mesh = ", ".join(f"{axis} {count}" for axis, count in sized["mesh"].items())
    print(f"{sized['topology']}, {sized['devices']} devices, as a mesh of {mesh}. Kernels: {sized['kernels']}")
    if not sized["compiled"]:
        print(_ONLY_LOWERED if has_compiler() else f"libtpu is not installed. {_ONLY_LOWERED}")
    print(
        f"Each device has {sized['memory_bytes'] / GIB:.2f} GiB: {sized['weight_bytes'] / GIB:.2f} for weights "
        f"in {sized['weight_format']}, {sized['state_bytes'] / GIB:.2f} for the caches "
        f"and {sized['scratch_bytes'] / GIB:.2f} for a step's scratch."
    )
    print(f"Each rank caches {sized['kv_tokens']:,} tokens; {sized['kv_tokens_that_fit']:,} would fit.\n")
    rows = []
    for row in sized["programs"]:
        counts = Counter[str]()
        sent = 0
        for collective in row["collectives"]:
            counts[collective["kind"]] += collective["count"]
            sent += collective["count"] * collective["bytes"]
        kinds = ", ".join(f"{count} {kind}" for kind, count in counts.most_common()) or "none"
        scratch = row["scratch_bytes"] / 2**20 if sized["compiled"] else None
        serial = (row["scatter_indices"], row["widest_sort"])
        rows.append((row["name"], row["roofline_ms"], scratch, *serial, kinds, sent / 2**20))
    header = ("step", "roofline ms", "scratch MiB", "scatter indices", "widest sort", "collectives", "their MiB")
    report.print_table(header, rows)
    print(f"\nThe roofline is a lower bound at {sized['roofline_context']:,} tokens of context, without collectives.")


def main() -> None:
    parser = cli.build_parser("specjax compile", "Sizes the server's steps for a TPU that is not there.")
    parser.add_argument("--topology", required=True, help="such as v5e:4x4, v5p:2x2x1, v6e:2x4 or tpu7x:2x2x1")
    parser.add_argument("--context", type=report.count, default=1024, help="for the roofline (default: 1024)")
    parser.add_argument("--lower-only", action="store_true", help="do not compile, even if libtpu is installed")
    parser.add_argument("--json", type=report.output_file, help="write the results here")
    args = parser.parse_args()
    settings = cli.parse_settings(parser, args)
    report.spare_input(args.config and Path(args.config), args.json)
    logging.getLogger("specjax.loading").setLevel(logging.WARNING)  # nothing is loaded
    with tempfile.TemporaryDirectory() as scratch:
        if args.config:
            file_alone = parser.parse_args(["--config", args.config, "--topology", "-"])
            named = cli.parse_settings(parser, file_alone)
            settings = with_shapes(settings, args.config, named=named, scratch=Path(scratch))
        try:
            sized = size(settings, args.topology, args.context, lower_only=args.lower_only)
        except ConfigError as error:
            # The user knows these configs as parts of their own file, not by the temporary folder.
            message = str(error).replace(f"{scratch}{os.sep}", f"{args.config}: the shape of the ")
            raise ConfigError(message) from error
    show(sized)
    report.write_json(args.json, sized)


if __name__ == "__main__":
    cli.run(main)
