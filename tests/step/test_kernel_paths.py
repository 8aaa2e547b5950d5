"""Whole steps through the Pallas kernels: run where they can be, and else lowered or compiled for their hardware."""

import functools
import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.flax import load_file, save_file

from kernels_pallas.backend import JAX_SUITS_GPU, native_backend
from kernels_pallas.experts import uses_kernel
from specjax import Engine, Shape, decode_step, prefill, start
from specjax.bench.shapes import TARGETS, random_drafter, random_target
from specjax.check import check
from specjax.config.settings import Settings
from specjax.drafters.base import Drafter
from specjax.layers.batch import ForwardBatch
from specjax.layers.moe import MoEConfig
from specjax.layers.norm import RMSNorm
from specjax.models.decoder import Decoder
from specjax.models.registry import read_config
from specjax.prompts import Prompt
from specjax.step.state import Pair
from specjax.weights.source import RandomWeights
from tests.support.checkpoints import BASE, FAMILIES
from tests.support.conformance import LLAMA, QWEN, draft_path, expected
from tests.support.rounds import prefilled
from tests.support.staggered import one_after_another
from tests.support.tpu_topology import compile_for, mosaic_kernels, tpu_mesh

NATIVE, _ = native_backend(jax.devices()[0])
NAMES = ["qwen3-moe", "glm4-moe", "deepseek-v3", "gpt-oss", "qwen3-next", "qwen3.5", "qwen3.5-moe"]
NAMES += ["smollm3", "gemma3-text", "mixtral", "phi3"]
NAMES += ["gemma4-shared", "gemma4-moe", "gemma4-unified", "deepseek-v3.2", "glm-5.2", "kimi-k2.5", "glm4-moe-lite"]
NAMES += ["minimax-m2", "ministral3", "mistral4", "nemotron-3", "nemotron-h"]
TREE = {"speculative_num_steps": 5, "speculative_eagle_topk": 4, "speculative_num_draft_tokens": 16}


def with_heads_of_128(source, folder):
    """The same Qwen3 model, with each head's 32 values at every fourth place, where RoPE has their frequencies."""
    shutil.copytree(source, folder)
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if ".self_attn." in name:
            axis = int("o_proj" in name)
            # The zeros double what each head norm gives and halve the softmax's scale, which leaves a factor of 2.
            weight = weight / 2 if "k_norm" in name else weight
            gaps = [(0, 3, 3) if i == axis else (0, 0, 0) for i in range(weight.ndim)]
            weights[name] = jax.lax.pad(weight, weight.dtype.type(0), gaps)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(expected(source, "config.json") | {"head_dim": 128}))
    return str(folder)


def check_near_ties(target, draft, options):
    options = {"kernels": "pallas", "dtype": "bfloat16", "chunked_prefill_size": 64} | options
    settings = Settings(model_path=target, speculative_draft_model_path=draft, **options)
    prompts = [Prompt([{"role": "user", "content": c["question"]}], "", "") for c in expected(target)["cases"]]
    result = check(settings, prompts, max_new_tokens=96)
    parted = [request for request in result["requests"] if request["kind"] != "same"]
    print(len(result["requests"]), "requests, of which these differ:", parted, result["tokens_a_pass"])
    assert "reference" not in result["settings"]["kernel_path"]
    assert result["lossless"], parted
    assert len(parted) <= 2, "ties are rare, so more suggest a small fault"
    assert result["tokens_a_pass"] > 2


@pytest.mark.skipif(NATIVE == "reference", reason="needs a GPU or a TPU")
@pytest.mark.parametrize(
    "target, draft, options",
    [
        (LLAMA, draft_path("eagle3-safeailab"), TREE),
        (QWEN, draft_path("dspark-deepspec"), {"speculative_eagle_topk": 8, "page_size": 16}),
        (QWEN, draft_path("dflash-speculators"), {"speculative_use_rejection_sampling": True}),
        (QWEN, LLAMA, TREE),
        (QWEN, draft_path("dflash-zlab"), {"speculative_eagle_topk": 8, "speculative_num_draft_tokens": 256}),
    ],
    ids=["eagle3-tree", "dspark-tree", "dflash-rejection", "standalone-tree", "256-nodes"],
)
def test_bfloat16_decoding_differs_from_plain_only_at_near_ties(target, draft, options):
    check_near_ties(target, draft, options)


@pytest.mark.skipif(NATIVE != "gpu", reason="needs a Hopper GPU: other GPUs take the portable kernels in every test")
def test_the_portable_kernels_differ_from_plain_only_at_near_ties():
    options = {"kernels": "portable", "speculative_eagle_topk": 8, "max_running_requests": 4}
    check_near_ties(QWEN, draft_path("dspark-deepspec"), options)


@pytest.mark.skipif(NATIVE == "reference", reason="needs a GPU or a TPU")
def test_the_fused_products_differ_from_plain_only_at_near_ties(tmp_path):
    """`project_qkv` takes only heads of 128, and like `linear` at most 64 rows: so one request at a time."""
    target = with_heads_of_128(QWEN, tmp_path / "target")
    draft = with_heads_of_128(draft_path("dspark-deepspec"), tmp_path / "draft")
    check_near_ties(target, draft, {"speculative_eagle_topk": 8, "max_running_requests": 1})


@pytest.mark.skipif(NATIVE == "reference", reason="needs a GPU or a TPU")
def test_mixed_steps_give_the_stored_texts_but_at_near_ties(tmp_path):
    """The requests take turns to have logprobs and a bias of nothing."""
    target = with_heads_of_128(QWEN, tmp_path / "target")
    draft = with_heads_of_128(draft_path("dspark-deepspec"), tmp_path / "draft")
    cases = expected(QWEN)["cases"]
    options = [{}, {"return_logprob": True}, {"logit_bias": {5: 0}}]
    params = [{"temperature": 0, "max_new_tokens": 96} | options[index % 3] for index in range(len(cases))]
    sizes = {"max_running_requests": 4, "chunked_prefill_size": 256, "speculative_num_steps": 3}
    with Engine(target, speculative_draft_model_path=draft, kernels="pallas", dtype="bfloat16", **sizes) as engine:
        outputs, _ = one_after_another(engine, [case["prompt_ids"] for case in cases], params)
        totals = engine._worker.loop.totals
    same = sum(output == case["output_ids"][:96] for output, case in zip(outputs, cases, strict=True))
    print(same, "of", len(cases), "are the same;", totals.mixed, "mixed steps;", totals.tokens / totals.passes)
    assert same >= len(cases) - 2
    assert totals.mixed >= 6 and totals.tokens > 2 * totals.passes


def widened(name, backend):
    """The family's small model, at sizes that the kernels take: the published ones, where a kernel turns on them."""
    wider = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 64}
    wider |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_attention_heads": 16}
    wider |= {"original_max_position_embeddings": 512}  # Phi-3's, which must hold the text
    of_128 = ("index_head_dim", "index_topk", "moe_latent_size", "linear_key_head_dim", "linear_value_head_dim")
    wider |= {key: 128 for key in of_128 if FAMILIES[name].get(key)}
    if name in ("gemma4-shared", "gemma4-moe") and NATIVE != "tpu":
        wider |= {"head_dim": 256, "global_head_dim": 512}
    config = BASE | FAMILIES[name] | wider
    config = read_config(config | {"text_config": config.get("text_config", {}) | wider}, name)
    target = Decoder(RandomWeights(name, "bfloat16", backend), config)
    for layer in target.stack.layers if "gemma4" in name else ():  # its gains stand for the scale of the scores
        gains = layer.mixer.q_norm.weight
        gains.fill(gains[...] * gains.shape[0] ** -0.5)
    return target


@pytest.mark.skipif(NATIVE == "reference", reason="needs a GPU or a TPU")
@pytest.mark.parametrize("name", NAMES)
def test_each_family_gives_the_references_logits_on_the_kernels(name):
    """After a prefill and a round. A few rows may differ, as rounding can give a token another expert."""
    tokens, results = np.random.default_rng(0).integers(BASE["vocab_size"], size=(4, 160)), []
    for backend in (NATIVE, "reference"):
        target = widened(name, backend)
        config = target.config
        state, batch = prefilled(Pair(target, Drafter()), tokens[:, :150].tolist(), page_size=64)
        assert not any(getattr(part, "unsupported", None) for part in state.cache.states)
        assert (
            not config.parts(MoEConfig)
            or uses_kernel(NATIVE, target.stack.layers[-1].mlp.routed.down[...])
            or NATIVE == "tpu"
        )
        view = ForwardBatch.causal(page_table=batch.page_table, starts=state.lengths, width=6)
        results.append(
            target.logits(jax.jit(Decoder.__call__)(target, tokens[:, 150:156], view, state.cache).streams[-1])
        )
    errors = abs(results[0] - results[1]).max(1) / results[1].std()
    print(np.sort(errors))
    assert np.quantile(errors, 0.7) < 0.1


@pytest.mark.skipif(NATIVE == "reference", reason="needs a GPU or a TPU")
@pytest.mark.parametrize("shared_width", [0, 128])
def test_a_token_gets_the_same_experts_alone_and_among_others(shared_width):
    """On Hopper, one token's take other kernels."""
    config = MoEConfig(width=128, num_experts=128, experts_per_token=8, normalise=True, shared_width=shared_width)
    x = jax.random.normal(jax.random.key(0), (5, 512), "bfloat16")

    def through(backend, x):
        weights = RandomWeights("experts", "bfloat16", backend)
        layer = config.build(weights, "mlp", hidden=512)
        norm = RMSNorm(weights, "norm", width=512, eps=1e-6)
        run = jax.jit(lambda layer, norm: layer(x, norm, residual=x / 8, sequence_parallel=False))
        return np.float32(run(layer, norm))

    together = through(NATIVE, x)
    np.testing.assert_allclose(through(NATIVE, x[:1]), together[:1], rtol=2**-6, atol=2**-6)  # two roundings
    errors = abs(together - through("reference", x)).max(1) / together.std()
    assert np.median(errors) < 0.1  # rounding can give a token another expert


@pytest.mark.slow
@pytest.mark.skipif(NATIVE != "reference", reason="the real kernels run here")
def test_the_engine_decodes_through_the_interpreted_tpu_kernels():
    case = expected(draft_path("eagle3-safeailab"), "expected_tree.json")["cases"][0]
    length = 1 + sum(round["accepted"] + 1 for round in case["rounds"][:3])
    settings = TREE | {"context_length": 64, "max_running_requests": 1, "chunked_prefill_size": 32}
    settings["disable_logit_features"] = True  # fewer programs to compile
    draft = draft_path("eagle3-safeailab")
    with Engine(LLAMA, speculative_draft_model_path=draft, kernels="interpret", **settings) as engine:
        reply = engine.generate(case["prompt_ids"], {"temperature": 0, "max_new_tokens": length})
        assert engine.info()["kernel_path"] == "Pallas (TPU, interpreted)"
    assert (reply["output_ids"], reply["meta_info"]["spec_verify_ct"]) == (case["output_ids"][:length], 3)


def abstract_step(backend, method, monkeypatch):
    """Qwen3-8B's shape, cut to six layers, with a cache far larger than any scratch array."""
    monkeypatch.setitem(TARGETS, "cut", TARGETS["qwen3-8b"] | {"num_hidden_layers": 6})

    def build():
        target = random_target("cut", "bfloat16", backend)
        pair = Pair(target, random_drafter(method, "cut", target))
        return pair, *start(pair, [[1] * 64] * 2, max_new_tokens=40000, page_size=64)

    return jax.eval_shape(build)


@pytest.mark.slow
def test_a_whole_round_compiles_for_v6e_with_the_cache_in_place(monkeypatch):
    pair, state, batch, _ = abstract_step("tpu", "eagle3", monkeypatch)
    step = functools.partial(decode_step, shape=Shape(5, 4, 16), budget=24)
    compiled = compile_for(tpu_mesh(), step, pair, state, batch, donate_argnums=1)
    memory, cache = compiled.memory_analysis(), state.cache.states[0].data.size * 2
    assert {"tree_attention", "choose", "walk"} <= mosaic_kernels(compiled)
    assert memory.alias_size_in_bytes > cache > 4 * memory.temp_size_in_bytes


@pytest.mark.skipif(not JAX_SUITS_GPU, reason="the GPU kernels need a newer JAX")
def test_whole_steps_lower_for_a_gpu(monkeypatch):
    pair, state, batch, chunks = abstract_step("gpu", "dspark", monkeypatch)
    for traced in (prefill.trace(pair, state, chunks[0]), decode_step.trace(pair, state, batch, Shape(7, 8, 32))):
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
