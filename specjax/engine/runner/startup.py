"""From settings to compiled programs, on one host or many."""

import contextlib
import dataclasses
import logging
import sys
import time
from collections.abc import Callable, Iterator

import jax

from specjax import loading
from specjax.config.settings import Settings
from specjax.engine.runner import compile_cache, hosts, memory
from specjax.engine.runner.lockstep import Link
from specjax.engine.runner.plan import Plan, make_plan
from specjax.engine.runner.runner import Runner
from specjax.errors import ConfigError
from specjax.layers.packed import weight_format
from specjax.sampling.own_rule import Rule
from specjax.step.state import Pair

log = logging.getLogger(__name__)


def lead(
    settings: Settings,
    load: Callable[[], loading.Loaded],
    *,
    progress: bool,
    processors: tuple = (),
    accept: Rule | None = None,
) -> tuple[loading.Loaded, Runner]:
    """The weights, and a runner that is ready to serve. Other hosts follow host 0 until it closes, and then exit."""
    with compile_cache.maintained():
        return _lead(settings, load, progress=progress, processors=processors, accept=accept)


def _lead(
    settings: Settings, load: Callable[[], loading.Loaded], *, progress: bool, processors: tuple, accept: Rule | None
) -> tuple[loading.Loaded, Runner]:
    link = hosts.join(settings)
    try:
        loaded, runner = _start(settings, load, progress=progress, processors=processors, accept=accept, link=link)
        if not link or link.leads:
            return loaded, _warm_up(runner)
        log.info("Following host 0")
        hosts.following.set()
        runner.device.follow()
    except BaseException:
        if link:
            link.abandon()
        raise
    sys.exit(0)


def _start(
    settings: Settings,
    load: Callable[[], loading.Loaded],
    *,
    progress: bool,
    processors: tuple,
    accept: Rule | None,
    link: Link | None,
) -> tuple[loading.Loaded, Runner]:
    with jax.set_mesh(loading.mesh_for(settings)):
        start = time.perf_counter()
        with _if_out_of_memory("for the weights: set quantization to fp8 or int4, or raise tp_size"):
            loaded = load()
            pair = jax.block_until_ready(loaded.pair)
        log.info("The weights took %.1f s", time.perf_counter() - start)

        def compiled(free: memory.Free) -> Runner:
            plan = dataclasses.replace(make_plan(settings, pair, free=free, accept=accept), processors=processors)
            _describe(settings, pair, plan)
            runner = Runner(pair, plan, progress=progress, link=link)
            runner.device.wait()
            return runner

        # The cache's size is part of every program, so the first plan can only estimate what the programs need.
        free = memory.measure(pair)
        runner = compiled(free)
        corrected = memory.with_scratch_if_short(pair, runner.plan.pool, free, runner.device.scratch_bytes())
        if corrected:
            log.warning("The largest step needs %.1f GiB, so the KV cache must be smaller", corrected.scratch / 2**30)
            runner.device.free_state()
            runner = compiled(corrected)
        return loaded, runner


def _warm_up(runner: Runner) -> Runner:
    with _if_out_of_memory(f"in a first step: lower mem_fraction_static, or {memory.SMALLER_STEPS}"):
        return runner.warm_up()


@contextlib.contextmanager
def _if_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # an operation outside `jit` raises the second
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise ConfigError(f"the device ran out of memory {advice}") from error


def _describe(settings: Settings, pair: Pair, plan: Plan) -> None:
    stored = weight_format(pair.target) or pair.target.stack.dtype.name
    log.info("Weights: %.2f GiB on each device, with the target in %s", memory.weight_bytes(pair) / 2**30, stored)
    log.info("Kernels: %s", plan.kernels)
    log.info("KV cache: %d tokens in pages of %d", plan.pool.pages * plan.pool.page_size, plan.pool.page_size)
    if plan.pool.window_pages:
        window_tokens = plan.pool.window_pages * plan.pool.page_size
        log.info("Sliding layers keep %d of them, in windows of %d", window_tokens, plan.pool.window)
    if plan.accept:
        log.warning("Drafts are judged by a rule of your own, so the output may not have the target's distribution")
    choice = "pinned to a" if settings.pinned else "tuned as it runs, up to a"
    if plan.decodes[0].shape.steps:
        log.info("Speculation: %s, %s %s", pair.drafter.name, choice, plan.decodes[0].shape)
