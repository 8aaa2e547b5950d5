"""What the tuner may choose from beside waiting prompts."""

import dataclasses

import pytest

from specjax.drafters.tree import PLAIN
from specjax.engine.runner.menu import MixedPass, Program
from specjax.engine.scheduler.schedule import StepScheduler
from tests.support.fake_device import SLOTS, make_loop, make_request


@pytest.mark.parametrize("prompt, offered", [(4, [4, 1]), (33, [1])])
def test_trees_leave_waiting_prompts_half_of_a_mixed_pass(prompt, offered):
    loop = make_loop(tokens=400, caching=False)
    running = [make_request([1] * 33, 50) for _ in range(2)]
    for request in running:
        loop.add(request)
    while not all(request.output for request in running):
        loop.step()
    loop.add(make_request([1] * prompt, 5))
    loop.ranks.admit(0)

    decodes = (*loop.plan.decodes, Program.whole(SLOTS, PLAIN))
    plan = dataclasses.replace(loop.plan, decodes=decodes, mixed=(MixedPass(batch=SLOTS, nodes=4, tokens=12, tiles=3),))
    seen = []
    loop.tuner.choose = lambda options, *_, **__: seen.extend(options) or options[0]
    StepScheduler(dataclasses.replace(plan, cheap_padding=12), loop.ranks).schedule(loop.tuner)
    assert [program.nodes for program in seen] == offered
