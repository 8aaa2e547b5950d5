"""The command line of `python -m specjax.report`. It never opens a device itself."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from specjax.bench import report
from specjax.config import cli
from specjax.report import parts

_PARTS = ("pair", "rounds")
_SHAPES = ("qwen3-8b", "qwen3-0.6b", "tiny")


def problems(found: dict[str, Any]) -> list[str]:
    lines = [f"the kernels were not all tried: {found['failed']}"] if "failed" in found else []
    lines += [f"{name}: {own['result']}" for name, own in found["kernels"].items() if own["result"].isupper()]
    lines += [f"the {part} failed: {found[part]['failed']}" for part in _PARTS if "failed" in found.get(part, {})]
    if found.get("pair", {}).get("lossless") is False:
        lines.append("the pair is NOT LOSSLESS")
    return lines


def show(found: dict[str, Any]) -> None:
    machine = found["machine"]
    if machine:
        print(f"{machine['device']}, JAX {machine['libraries']['jax']}, backend {machine['backend']}\n")
    errors = {name: f"{own['error']:.1e}" for name, own in found["kernels"].items() if "error" in own}
    rows = [(name, own["result"], errors.get(name)) for name, own in found["kernels"].items()]
    report.print_table(("kernel", "against the reference", "error"), rows)
    pair = found.get("pair", {})
    if "requests" in pair:
        verdicts = ", ".join(f"{count} {kind}" for kind, count in pair["requests"].items())
        print(f"\nThe pair's requests against plain decoding: {verdicts}.")
    rounds = found.get("rounds", {})
    if "rows" in rounds:
        print(f"\nRounds at the shape of {rounds['shape']}, with random weights and forced acceptance:")
        times = [
            (name, row["ms"], row["floor_ms"], row["ms"] / row["floor_ms"]) for name, row in rounds["rows"].items()
        ]
        report.print_table(("round", "ms", "floor ms", "x floor"), times)


def _parser() -> argparse.ArgumentParser:
    description = "Checks every kernel, runs a pair and times rounds on this chip. It writes a file, and sends nothing."
    parser = argparse.ArgumentParser("specjax report", description=description, allow_abbrev=False)
    add = parser.add_argument
    add("--json", type=report.output_file, default="specjax-report.json", help="(default: specjax-report.json)")
    add("--kernels", default="auto", choices=("auto", "portable", "reference", "interpret"), help="(default: auto)")
    add("--shape", choices=_SHAPES, help="of the timed rounds (default: the largest that fits; on a CPU, tiny)")
    add("--skip", action="append", default=[], choices=_PARTS, help="leave out this part")
    add("flags", nargs="*", help="after --, flags of `specjax check` that name a pair (default: two SmolLM2 models)")
    return parser


def main() -> None:
    args = _parser().parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        print("Comparing each kernel with its reference...", file=sys.stderr)
        found = parts.kernels(scratch, args.kernels)
        wanted = [part for part in _PARTS if found["machine"] and part not in args.skip]
        found |= {part: {"failed": "it was interrupted"} for part in wanted}
        report.write_json(args.json, found)  # after each part, in case the next one hangs
        if "pair" in wanted:
            print("Decoding with and without speculation...", file=sys.stderr)
            found["pair"] = parts.pair(scratch, args.kernels, args.flags)
            report.write_json(args.json, found)
        if "rounds" in wanted:
            print("Timing rounds...", file=sys.stderr)
            found["rounds"] = parts.rounds(scratch, args.kernels, args.shape or parts.shape_for(found["machine"]))
            report.write_json(args.json, found)
    show(found)
    wrong = problems(found)
    print("", *([f"PROBLEM: {line}" for line in wrong] or ["Nothing failed."]), sep="\n")
    print(f"The report is {args.json}: read it, and send it to us either way.")
    if wrong:
        sys.exit(1)


if __name__ == "__main__":
    cli.run(main)
