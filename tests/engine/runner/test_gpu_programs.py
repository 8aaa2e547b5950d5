"""The engine's programs for a GPU, lowered here: logits processing costs the others nothing, and fits its kernels."""

import re
import types

import jax
import pytest

from specjax import ConfigError, Drafter
from specjax.bench.shapes import TARGETS, random_drafter, random_target
from specjax.config.settings import Settings
from specjax.engine.runner import memory, plan, spmd, traces
from specjax.engine.runner.jobs import HISTORY, SCORING, finish_key, jobs, masks_key, processed_finish_key, stage_keys
from specjax.step.state import Pair

pytestmark = pytest.mark.slow


@pytest.fixture
def lowerer(monkeypatch):
    """Qwen3-8B's shape with EAGLE-3, cut to a few layers, on 80 GiB."""
    monkeypatch.setitem(TARGETS, "cut", TARGETS["qwen3-8b"] | {"num_hidden_layers": 6})
    monkeypatch.setattr(plan, "resolve_backend", lambda *_: ("gpu", None))

    def build():
        target = random_target("cut", "bfloat16", "gpu")
        return Pair(target, random_drafter("eagle3", "cut", target))

    pair = jax.eval_shape(build)

    def make(**options):
        settings = Settings(model_path="cut", max_total_tokens=2**16, **options)
        made = plan.make_plan(settings, pair, types.SimpleNamespace(platform="gpu"), memory.Free(80 * 2**30, 0))
        state = spmd.abstract_state(pair, made.pool)
        every = jobs(made, (traces.sketch(pair), state))

        def lower(key):
            step, inputs = every[key]
            function = jax.jit(lambda *args: step(*args), donate_argnums=1)
            traced = function.trace(jax.tree.leaves(pair), jax.tree.leaves(state), *inputs)
            return traced.lower(lowering_platforms=("cuda",)).as_text()

        return made, list(every), lower

    return make


def test_logits_processing_adds_no_program_of_the_targets_layers_but_for_scores_and_predictions(lowerer):
    full, every, lower = lowerer()
    bare, fewer, _ = lowerer(disable_logit_features=True, disable_radix_cache=True)
    assert (full.decodes, full.prefills, full.mixed) == (bare.decodes, bare.prefills, bare.mixed)
    assert full.pool.slots == 256
    predicting = {key for program in full.predicting for key in stage_keys(program)}
    processing = {*full.processing, *map(masks_key, full.processing), *map(processed_finish_key, full.staged)}
    assert set(every) - set(fewer) - predicting - processing == {SCORING, HISTORY}
    assert len(full.processing) == 3
    assert "tree_attention" not in lower(full.processing[-1])


def test_the_processing_programs_lower_for_a_gpu(lowerer):
    made, _, lower = lowerer(speculative_use_rejection_sampling=True, max_running_requests=4)
    chain = made.staged[0]
    for key in [made.processing[-1], masks_key(made.processing[-1]), finish_key(chain), SCORING]:
        assert ("top_k" in lower(key)) == (key in (made.processing[-1], SCORING))


def test_no_stage_has_a_loop_or_branch_at_which_the_host_would_wait(lowerer):
    made, _, lower = lowerer()
    plain = made.decodes[-1]
    for key in (made.processing[-1], made.mixed[-1], *stage_keys(plain)):
        text = lower(key)
        branches = re.findall(r"^ *}, {\n(.*)\n(.*)", text, re.MULTILINE)
        # A choice by platform leaves a `case` of constants, which the compiler folds.
        assert all("stablehlo.constant" in first and "stablehlo.return" in second for first, second in branches)
        assert "stablehlo.while" not in text and "mosaic_gpu" in text


def test_the_programs_for_predictions_lower_for_a_gpu(lowerer):
    made, _, lower = lowerer()
    assert [(program.batch, program.predicted) for program in made.predicting] == [(4, 15), (32, 15), (256, 15)]
    assert all("mosaic_gpu" in lower(key) for key in stage_keys(made.predicting[-1]))


def test_experts_that_cannot_take_their_kernel_are_named(monkeypatch):
    monkeypatch.setattr(plan, "resolve_backend", lambda *_: ("gpu", None))

    def kernels(width, **options):
        changes = {"num_hidden_layers": 1, "moe_intermediate_size": width}
        monkeypatch.setitem(TARGETS, "cut", TARGETS["qwen3-30b-a3b"] | changes)
        pair = jax.eval_shape(lambda: Pair(random_target("cut", "bfloat16", "gpu"), Drafter()))
        settings, chip = Settings(model_path="cut", **options), types.SimpleNamespace(platform="gpu")
        return plan.make_plan(settings, pair, chip, memory.Free(80 * 2**30, 0)).kernels

    assert kernels(128, kernels="pallas") == "Pallas (Mosaic GPU)"
    assert "experts: the XLA reference (a matrix is 96 by 2048" in kernels(96)
    with pytest.raises(ConfigError, match="the experts cannot use them"):
        kernels(96, kernels="pallas")
