"""Meshes of simulated CPU devices give what one device gives."""

import dataclasses
import functools
import json
import shutil
import time

import jax
import numpy as np
import pytest

import specjax
from kernels_pallas.accept import choose, cutoffs, top_k
from specjax import ConfigError, Engine, SamplingParams, Shape, check, make_mesh
from specjax.bench.shapes import random_drafter, random_target
from specjax.config.settings import Settings
from specjax.engine.loop import EngineLoop
from specjax.engine.request import Request
from specjax.engine.runner.menu import MixedPass, Program
from specjax.engine.runner.plan import make_plan
from specjax.engine.runner.runner import Runner
from specjax.loading import load_pair, mesh_for
from specjax.step.state import Pair
from specjax.weights import checkpoint as weights
from tests.support import checkpoints
from tests.support.conformance import EOS, LLAMA, QWEN, draft_path, expected, outputs_of, prompts_of, target_of
from tests.support.marks import exhaustive, slow
from tests.support.rounds import run_rounds

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")

SMALL = {"dtype": "float32", "context_length": 128, "disable_logit_features": True}
PROGRAMS = {
    "chain": Program.whole(2, Shape.chain(4)),
    "tree": Program.whole(2, Shape(4, 3, 10)),
    "ragged": Program(2, Shape.chain(4), 6),
}


@pytest.mark.parametrize("backend", ["reference", slow("tpu_interpret")])
def test_sampling_over_a_split_vocabulary(backend):
    """259 ids do not divide by four. Rows 0 and 1 tie across shards, and row 2 holds a NaN."""
    rng = np.random.default_rng(0)
    logits = np.float32(2 * rng.normal(size=(64, 259)) - 20)
    logits[:2, [70, 200, 258]], logits[2, 140] = 0, np.nan
    temperature = np.float32([0, 0, 1, *rng.choice([0.7, 1, 2], 61)])
    filters = np.int32(rng.choice([0, 3, 100], 64)), *np.float32([rng.choice(x, 64) for x in ([1, 0.8], [0, 0.1])])
    keys = np.int32(rng.integers(2**31, size=(64, 2)))

    def run(backend):
        cutoff = cutoffs(logits, temperature, *filters, backend=backend)
        kept = logits >= np.asarray(cutoff)[:, None]
        return kept[3:], choose(logits, temperature, cutoff, keys, backend=backend), *top_k(np.delete(logits, 2, 0), 70)

    alone = run("reference")
    with jax.set_mesh(make_mesh(tp=4)):
        for ours, theirs in zip(run(backend), alone, strict=True):
            np.testing.assert_array_equal(ours, theirs)
    assert alone[1][:3].tolist() == [70, 70, -1]


@pytest.mark.parametrize("family, axes", [("llama3-tied", {"tp": 4}), ("llama-biased-linear", {"tp": 2, "cp": 2})])
def test_split_weights_give_the_same_logits(family, axes, tmp_path):
    """Neither the vocabulary of 97 nor the MLP of 45 divides, and four shards share two key/value heads."""
    config = checkpoints.BASE | checkpoints.FAMILIES[family] | {"intermediate_size": 45}
    shapes = {name: tuple(45 if n == 48 else n for n in s) for name, s in checkpoints.model_shapes(config).items()}
    folder = checkpoints.save(tmp_path, config, checkpoints.draw(shapes))

    def logits():
        target = specjax.load(folder, dtype="float32").target
        return target, target.logits(target.read(np.array(checkpoints.PROMPT)).streams[-1])

    _, alone = logits()
    with jax.set_mesh(make_mesh(**axes)):
        target, split = logits()
    np.testing.assert_allclose(split, alone, atol=2e-5)
    assert all(x.addressable_shards[0].data.size * axes["tp"] == x.size for x in jax.tree.leaves(target) if x.ndim > 1)
    with pytest.raises(ConfigError, match="under the mesh"):
        target.read(np.array(checkpoints.PROMPT))


def test_no_read_is_larger_than_a_shard(monkeypatch):
    tensors, shares = weights.tensors, []

    def counted(read, shape, index):
        part = read(index)
        shares.extend([part.size / np.prod(shape)] * (len(shape) > 1))
        return part

    def spy(file):
        return [(name, shape, functools.partial(counted, read, shape)) for name, shape, read in tensors(file)]

    monkeypatch.setattr(weights, "tensors", spy)
    with jax.set_mesh(make_mesh(tp=2)):
        specjax.load(QWEN, dtype="float32")
    assert set(shares) == {0.5}


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"tp_size": 3}, "tp_size 3 cannot share out 4 heads"),
        ({"tp_size": 4, "dp_size": 64}, "need 256 devices"),
        ({"cp_size": 2, "page_size": 5}, "multiple of cp_size"),
        ({"nnodes": 2}, "needs dist_init_addr"),
        ({"nnodes": 2, "node_rank": 2, "dist_init_addr": "127.0.0.1:1"}, "below nnodes"),
        ({"distributed": True, "nnodes": 2}, "leave out nnodes"),
        ({"tp_size": 4, "speculative_draft_tp_size": 2, "speculative_draft_model_path": LLAMA}, "1 or tp_size"),
    ],
)
def test_a_mesh_that_cannot_be_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        Engine(QWEN, **settings)


@functools.cache
def results_on(**sizes):
    """Ids and accepted lengths under each program, of four pairs of requests: one greedy, the other seeded.

    A pair shares its batch, and so its ragged budget, on any mesh.
    """
    draft = draft_path("dspark-deepspec")
    sizes |= SMALL | {"max_running_requests": 2, "chunked_prefill_size": 128, "disable_radix_cache": True}
    settings = Settings(model_path=QWEN, speculative_draft_model_path=draft, **sizes)
    with jax.set_mesh(mesh_for(settings)):
        pair = load_pair(settings)
        plan = make_plan(settings, pair)
        plan = dataclasses.replace(
            plan,
            pool=dataclasses.replace(plan.pool, tree_nodes=10, node_rows=20),
            prefills=(4,),
            decodes=tuple(PROGRAMS.values()),
            mixed=(MixedPass(batch=2, nodes=10, tokens=52, tiles=2),),
        )
        runner = Runner(pair, plan).warm_up()
    results, sampled = {}, SamplingParams(temperature=1.0, top_k=40, top_p=0.95)
    for name, program in PROGRAMS.items():
        loop = EngineLoop(runner, dataclasses.replace(plan, decodes=(program,)))
        requests = [
            Request(str(i), prompt, sampled if i % 2 else SamplingParams(temperature=0), len(prompt) + 32, i, [EOS])
            for i, prompt in enumerate(prompts_of(QWEN)[:8])
        ]
        for first in range(0, 8, 2 * plan.ranks):
            wave = requests[first : first + 2 * plan.ranks]
            for half in (wave[::2], wave[1::2]):  # the second's prompts are read beside the first's trees
                for request in half:
                    loop.add(request)
                loop.step()
            while loop.busy:
                loop.step()
        assert loop.totals.mixed or program.is_trimmed
        results[name] = [(request.output, request.histogram) for request in requests]
    return results


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes",
    [
        {"tp_size": 2, "dp_size": 2},
        *map(exhaustive, [{"tp_size": 2}, {"tp_size": 4}, {"dp_size": 2}, {"dp_size": 4}, {"cp_size": 2}]),
    ],
    ids=str,
)
def test_a_mesh_gives_one_devices_ids_and_verify_counts(sizes):
    alone = results_on()
    assert results_on(**sizes) == alone
    for runs in alone.values():
        assert [ids for ids, _ in runs[::2]] == [ids[:32] for ids in outputs_of(QWEN)[:8:2]]
        assert sum(len(ids) - 1 for ids, _ in runs) > 1.5 * sum(sum(passes) for _, passes in runs)
    assert alone["chain"] != alone["ragged"] != alone["tree"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "draft, axes, options",
    [
        ("eagle3-safeailab", {"tp": 2, "cp": 2}, {}),
        ("dflash-speculators", {"tp": 4}, {"speculative_draft_tp_size": 1}),
    ],
)
def test_the_public_steps_match_the_authors_rounds_on_a_mesh(draft, axes, options):
    cases = expected(draft_path(draft))["cases"][:3]
    shape = Shape.chain(len(cases[0]["rounds"][0]["draft_ids"]))
    with jax.set_mesh(make_mesh(**axes)):
        pair = specjax.load(
            target_of(draft), speculative_draft_model_path=draft_path(draft), dtype="float32", **options
        )
        prompts = [case["prompt_ids"] for case in cases]
        outputs, rounds, state = run_rounds(pair, prompts, shape, max_new_tokens=96, stop_token_ids=[EOS])
    for case, output, ours in zip(cases, outputs, rounds, strict=True):
        assert output == case["output_ids"]
        assert [tree.tokens[1:].tolist() for tree, _ in ours] == [round["draft_ids"] for round in case["rounds"]]
    assert state.cache.states[0].data.addressable_shards[0].data.size * 4 == state.cache.states[0].data.size
    assert pair.drafter.fc.weight[...].is_fully_replicated == bool(options)


def state_of(engine):
    """Its arrays, once no step is about to consume them."""
    while engine._worker._beat is not None:
        time.sleep(0.01)
    return engine._worker.loop.runner.device._state


@pytest.mark.slow
def test_hazard_26_idle_and_uneven_ranks():
    """One request on two ranks, and then one rank at the context's end while the other prefills."""
    draft = {"speculative_draft_model_path": draft_path("dspark-deepspec"), "speculative_num_steps": 4}
    options = SMALL | draft | {"max_running_requests": 1, "chunked_prefill_size": 16, "disable_radix_cache": True}
    prompts, greedy = prompts_of(QWEN), {"temperature": 0, "max_new_tokens": None, "ignore_eos": True}
    near_the_end, long = (prompts[0] + outputs_of(QWEN)[0])[:90], np.concatenate(prompts[1:])[:110].tolist()

    def summary(replies):
        return [(reply["output_ids"], reply["meta_info"]["spec_verify_ct"]) for reply in replies]

    with Engine(QWEN, **options) as engine:
        alone = summary(engine.generate([prompts[0], near_the_end, long], greedy))
    with Engine(QWEN, dp_size=2, **options) as engine:
        before = np.array(state_of(engine)[0])
        assert summary(engine.generate([prompts[0]], greedy)) == alone[:1]
        (busy, idle), (busy_before, idle_before) = (np.split(np.array(x), 2) for x in (state_of(engine)[0], before))
        assert (idle == idle_before).all() and (busy != busy_before).any()
        assert summary(engine.generate([near_the_end, long], greedy)) == alone[1:]
    assert len(alone[0][0]) > 1.5 * alone[0][1]


@pytest.mark.slow
def test_hazard_27_shards_agree_on_every_token(tmp_path):
    """Four shards, two key/value heads and 259 ids. Every real logit is far below the padding's 0."""
    config = {"model_type": "qwen2"} | checkpoints.BASE | {"vocab_size": 259}
    tensors = checkpoints.draw(checkpoints.model_shapes(config))
    tensors["model.embed_tokens.weight"][:, 0], tensors["lm_head.weight"][:, 0] = 8, -4
    tensors["model.norm.weight"][0] = 1
    folder = checkpoints.save(tmp_path, config, tensors)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{QWEN}/{name}", folder)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS}))
    tree = {"speculative_draft_model_path": folder, "speculative_num_steps": 3, "speculative_eagle_topk": 2}
    options = SMALL | tree | {"max_running_requests": 1, "chunked_prefill_size": 32}
    kinds = [{"temperature": 0}, {"temperature": 2.0}, {"top_k": 200, "top_p": 0.9, "min_p": 0.01}]
    params = [kind | {"sampling_seed": 7, "max_new_tokens": 48, "ignore_eos": True} for kind in kinds]

    def run(tp_size):
        with Engine(folder, tp_size=tp_size, **options) as engine:
            replies = engine.generate([checkpoints.PROMPT] * 3, params)
            for array in state_of(engine)[-4:]:  # the history, and the other arrays that every shard has whole
                assert len({np.asarray(copy.data).tobytes() for copy in array.addressable_shards}) == 1
        return [(reply["output_ids"], reply["meta_info"]["spec_verify_ct"]) for reply in replies]

    alone = run(1)
    assert run(2) == run(4) == alone
    assert all(max(ids) < 259 and passes < 24 for ids, passes in alone) and len(set(alone[1][0])) > 20


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the GPU kernels need a newer JAX")
@pytest.mark.parametrize("backend", ["gpu", pytest.param("portable", marks=pytest.mark.exhaustive)])
def test_a_round_lowers_for_gpus_on_a_mesh(backend):
    def build():
        target = random_target("qwen3-0.6b", "bfloat16", backend)
        pair = Pair(target, random_drafter("dspark", "qwen3-0.6b", target))
        return pair, *specjax.start(pair, [[1, 2, 3]], max_new_tokens=64)[:2]

    with jax.set_mesh(make_mesh(tp=4)):
        traced = specjax.decode_step.trace(*jax.eval_shape(build), Shape(4, 4, 16))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("mosaic_gpu") > 10 and "all_reduce" in text


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_check_runs_on_a_mesh(capsys):
    flags = "--tp 2 --dp 2 --speculative-num-steps 3 --max-running-requests 1 --chunked-prefill-size 32"
    draft = ["--speculative-draft", draft_path("eagle3-deepspec"), "--speculative-use-rejection-sampling"]
    check.main(["--model-path", QWEN, *draft, *flags.split(), "--max-new-tokens", "16", "--context-length", "128"])
    assert capsys.readouterr().out.count("same") == 4


def test_a_mesh_with_explicit_axes_is_refused():
    explicit = jax.make_mesh((2,), ("tp",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(explicit), pytest.raises(ConfigError, match=r"specjax\.make_mesh"):
        specjax.load(QWEN)
