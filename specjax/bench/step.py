"""Times whole engine rounds (draft, verify, sample, accept, commit and host work) on random weights."""

import argparse
import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from specjax import loading
from specjax.bench import floor, peer, profile, report
from specjax.bench.forced import Forced, ForcedRunner
from specjax.bench.shapes import random_drafter, random_target, with_random_adapter
from specjax.bench.suite import Row, read_suite
from specjax.config.settings import Settings, field_type
from specjax.engine.loop import EngineLoop
from specjax.engine.request import Request
from specjax.engine.runner.jobs import round_keys
from specjax.engine.runner.plan import PAGE_SIZES, make_plan
from specjax.engine.runner.runner import Runner
from specjax.errors import ConfigError, EngineError
from specjax.rounding import cdiv
from specjax.sampling.params import SamplingParams
from specjax.step.state import Pair

_SETTLE = 8  # rounds before the clock starts


class Case:
    """A row's engine. Building it starts the compiler, so that all rows compile side by side."""

    def __init__(self, row: Row, pair: Pair, rounds: int, kernels: str) -> None:
        self.row = row
        self.pair = pair
        self.rounds = rounds
        drafting = row.drafter != "none"
        if row.prefill and (drafting or row.batch > 1):
            raise ConfigError(f"row {row.name}: prefill is timed for one request and no drafter")
        self.run = 1 + row.accept if drafting else 1  # at most
        room = row.context + (2 * rounds + _SETTLE + 2 * row.batch + 4) * self.run
        page_size = max(PAGE_SIZES[jax.default_backend()], 64)
        settings = Settings(
            model_path=row.shape,
            kernels=kernels,
            disable_logit_features=True,
            disable_radix_cache=True,
            max_running_requests=row.batch,
            context_length=room,
            max_total_tokens=row.batch * (room + (pair.target.config.page_size or page_size)),
            speculative_num_steps=row.steps,
            speculative_eagle_topk=row.topk or (1 if drafting else None),
            speculative_num_draft_tokens=row.nodes,
        )
        plan = make_plan(settings, pair)
        tiles = min(cdiv(row.context * row.batch, plan.tile), plan.prefills[-1])
        prefill = next(size for size in plan.prefills if size >= tiles)
        plan = dataclasses.replace(plan, prefills=(prefill,), decodes=plan.decodes[-1:], mixed=())
        self.shape = plan.decodes[0].shape
        self.run = min(self.run, self.shape.steps + 1)
        self.runner: Runner
        if drafting:
            self.runner = ForcedRunner(pair._replace(drafter=Forced(pair, 1, row.accept)), plan)
        else:
            self.runner = Runner(pair, plan)

    def measure(self, ceilings: floor.Ceilings, profiled: bool) -> dict[str, Any]:
        row = self.row
        loop = EngineLoop(self.runner.warm_up())
        once: Callable[[], None]
        if row.prefill:
            once = functools.partial(self._prefill, loop)
            rounds = max(self.rounds // 10, 1)
            once()
            seconds = _time(once, rounds)
            work = floor.prefill_work(self.pair, row.context)
            extra: dict[str, Any] = {"tokens_per_second": row.context / seconds}
        else:
            once = loop.step
            rounds = self.rounds
            requests = self._fill(loop)
            before = sum(request.length for request in requests)
            seconds = _time(once, rounds)
            after = sum(request.length for request in requests)
            context = (before + after) / 2 / row.batch
            work = floor.round_work(self.pair, self.shape, row.batch, context)
            extra = {"context": context, "forced_tokens_a_pass": (after - before) / rounds / row.batch}
        if profiled:
            extra["profile"] = profile.kernel_times(once, min(rounds, 10))
        if loop.meter.stats().preemptions:
            raise EngineError(f"row {row.name} ran out of pages, so its time would include prefill")
        keys = [loop.plan.prefills[0]] if row.prefill else round_keys(loop.plan, loop.plan.decodes[0])
        scratch = max(self.runner.device.programs[key].memory_analysis().temp_size_in_bytes for key in keys)
        self.runner.device.release()
        return {
            "name": row.name,
            "ms": 1e3 * seconds,
            "floor_ms": 1e3 * ceilings.seconds(floor.total(work)),
            **floor.total(work)._asdict(),
            "parts": {name: part._asdict() for name, part in work.items()},
            "scratch_bytes": scratch,
            "kernels": loop.plan.kernels,
            **extra,
        }

    def _request(self, seed: int, length: int, limit: int) -> Request:
        row = self.row
        adapter = next(iter(self.pair.target.adapter_names), None)
        params = SamplingParams(temperature=row.temperature, top_k=row.top_k, top_p=row.top_p, lora_path=adapter)
        prompt = np.random.default_rng(seed).integers(self.pair.target.config.vocab_size, size=length).tolist()
        return Request(id=str(seed), prompt=prompt, params=params, limit=limit, seed=seed)

    def _prefill(self, loop: EngineLoop) -> None:
        loop.add(self._request(0, self.row.context, self.row.context + 1))
        while loop.busy:
            loop.step()

    def _fill(self, loop: EngineLoop) -> list[Request]:
        """Prefills the batch so that the timed rounds straddle the row's context."""
        length = max(self.row.context - (self.rounds // 2 + _SETTLE + self.row.batch // 4) * self.run, 1)
        requests = [self._request(i, length, loop.plan.pool.context_length) for i in range(self.row.batch)]
        for request in requests:
            loop.add(request)
        while not all(request.output for request in requests):
            loop.step()
        _time(loop.step, _SETTLE)
        return requests


def _time(once: Callable[[], None], rounds: int) -> float:
    start = time.perf_counter()
    for _ in range(rounds):
        once()
    return (time.perf_counter() - start) / rounds


def _parser(prog: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog, description=description, allow_abbrev=False)
    parser.add_argument("--suite", type=Path, help="a YAML file of rows, in place of the one row that flags describe")
    parser.add_argument("--rows", help="only the suite's rows of these names, separated by commas")
    parser.add_argument("--rounds", type=report.count, default=60, help="timed rounds a row (default: 60)")
    parser.add_argument("--dtype", default="auto", choices=("auto", "bfloat16", "float16", "float32"))
    parser.add_argument("--kernels", default="auto", choices=("auto", "pallas", "portable", "reference", "interpret"))
    parser.add_argument("--profile", action="store_true", help="also list the kernels that take the time")
    parser.add_argument("--no-peer", action="store_true", help="leave out transformers, which needs torch and a GPU")
    parser.add_argument("--json", type=report.output_file, help="write the results here")
    for field in dataclasses.fields(Row):
        kind = field_type(field)
        options: dict[str, Any] = {"action": "store_const", "const": True} if kind is bool else {"type": kind}
        text = f"{field.metadata['help']} ({', '.join(field.metadata['choices']) or field.default})"
        parser.add_argument(f"--{field.name.replace('_', '-')}", help=text, **options)
    return parser


def _rows(args: argparse.Namespace) -> list[Row]:
    given = {f.name: getattr(args, f.name) for f in dataclasses.fields(Row) if getattr(args, f.name) is not None}
    if args.suite and given:
        raise ConfigError(f"--suite describes its own rows, so --{next(iter(given))} does not apply")
    rows = read_suite(args.suite) if args.suite else [Row(**given)]
    wanted = args.rows.split(",") if args.rows else [row.name for row in rows]
    unknown = set(wanted) - {row.name for row in rows}
    if unknown:
        raise ConfigError(f"--rows names {', '.join(sorted(unknown))}, but there is no such row")
    return [row for row in rows if row.name in wanted]


def main(prog: str, description: str, argv: list[str]) -> None:
    args = _parser(prog, description).parse_args(argv)
    report.spare_input(args.suite, args.json)
    rows = _rows(args)
    # The peer goes first, while the card's memory is free.
    rival = {"skipped": "--no-peer"} if args.no_peer else peer.measure(rows[0].shape, rows[0].context)
    loading.prepare_jax()
    dtype = loading.resolve_dtype(args.dtype)
    ceilings = floor.measure_ceilings(dtype)
    backend, _ = loading.resolve_backend(args.kernels)
    target_of = functools.cache(random_target)
    drafter_of = functools.cache(random_drafter)

    def pair_of(row: Row) -> Pair:
        fp8_cache = row.kv_cache_dtype == "fp8"
        target = target_of(row.shape, dtype, backend, quantization=row.quantization, fp8_cache=fp8_cache)
        drafter = drafter_of(row.drafter, row.shape, target, quantization=row.draft_quantization, fp8_cache=fp8_cache)
        return Pair(with_random_adapter(target, row.lora_rank) if row.lora_rank else target, drafter)

    cases = [Case(row, pair_of(row), args.rounds, args.kernels) for row in tqdm(rows, "Tracing")]
    for case in cases:
        case.runner.device.wait()  # no row is timed while another's compiler takes the host's cores
    results = [case.measure(ceilings, args.profile) for case in tqdm(cases, "Timing")]

    device = report.device_name()
    kernels = " or ".join(dict.fromkeys(result["kernels"] for result in results))
    print(f"{device}, {dtype}, random weights with forced acceptance, {kernels}")
    print(f"{ceilings.bytes_per_second / 1e9:.0f} GB/s and {ceilings.flops_per_second / 1e12:.2f} TFLOP/s measured")
    table = [
        (r["name"], r["ms"], r["floor_ms"], r["ms"] / r["floor_ms"], r["bytes"] / 1e9, r["scratch_bytes"] / 2**20)
        for r in results
    ]
    report.print_table(("round", "ms", "floor ms", "x floor", "GB read", "scratch MiB"), table)
    print(f"transformers: {rival['ms']:.2f} ms a token" if "ms" in rival else f"No peer: {rival['skipped']}")
    for result in results if args.profile else ():
        report.print_table((result["name"], "launches", "ms"), result["profile"][:25])
    report.write_json(args.json, {"device": device, **ceilings._asdict(), "rows": results, "peer": rival})
