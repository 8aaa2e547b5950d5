"""From settings to compiled programs, on one host or many."""

import logging

import jax

from specjax import loading
from specjax.engine.plan import make_plan
from specjax.engine.runner import Runner
from specjax.settings import Settings
from specjax.step.state import Pair

log = logging.getLogger(__name__)


def lead(settings: Settings, drafter: loading.OwnDrafter | None, progress: bool) -> tuple[Pair, Runner]:
    """The weights, and a runner that is ready to serve."""
    with jax.set_mesh(loading.mesh_for(settings)):
        pair = loading.load_pair(settings, drafter, progress)
        plan = make_plan(settings, pair)
        log.info("Kernels: %s", plan.kernels)
        log.info("KV cache: %d tokens in pages of %d", plan.pool.pages * plan.pool.page_size, plan.pool.page_size)
        choice = "pinned to a" if settings.pinned else "tuned as it runs, up to a"
        if plan.decodes[0].shape.steps:
            log.info("Speculation: %s, %s %s", pair.drafter.name, choice, plan.decodes[0].shape)
        return pair, Runner(pair, plan, progress).warm_up()
