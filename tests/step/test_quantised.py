"""Speculation keeps the output of a quantised model, and of one with an FP8 cache."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from specjax import Engine, SamplingParams, Shape, check, make_mesh
from specjax.layers.kv_cache import rounded_to_fp8
from specjax.layers.packed import weight_format, without_fp8_rounding
from tests.support import assistants, direct
from tests.support.checkpoints import BASE, FAMILIES, PROMPT, draw, model_shapes, save, save_model
from tests.support.conformance import draft_path, outputs_of, prompts_of, target_of
from tests.support.marks import exhaustive, slow
from tests.support.quantised import LIBRARY_LOGITS, WRITTEN
from tests.support.rounds import prefilled, run_rounds

FP8_CACHE = {"kv_cache_dtype": "fp8"}
GREEDY_AND_SEEDED = {"temperature": [0.0, 1.0], "sampling_seed": [0, 7], "chunk_size": 16, "page_size": 8}


def assert_lossless(pair, prompts, *, least_accepted, tokens=24):
    plain, _, _ = run_rounds(pair, prompts, Shape.chain(0), max_new_tokens=tokens, **GREEDY_AND_SEEDED)
    for shape in (Shape.chain(3), Shape(3, 2, 8)):
        outputs, rounds, _ = run_rounds(pair, prompts, shape, max_new_tokens=tokens, **GREEDY_AND_SEEDED)
        assert outputs == plain
        assert np.mean([done.accepted for own in rounds for _, done in own]) >= least_accepted
    return plain


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, settings",
    [("modelopt-fp8", FP8_CACHE), exhaustive("ct-fp8-tensor", FP8_CACHE)]
    + [exhaustive(name, {}) for name in LIBRARY_LOGITS],
)
def test_a_quantised_checkpoint_keeps_its_text(name, settings):
    """Its draft is the same model in another format, so some drafts are accepted and some are not."""
    draft = WRITTEN / ("awq" if name != "awq" else "gptq-int4")
    pair = specjax.load(WRITTEN / name, speculative_draft_model_path=draft, dtype="float32", **settings)
    assert_lossless(pair, [PROMPT] * 2, least_accepted=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "family, settings",
    [("qwen3-moe", {"quantization": name}) for name in ("fp8", "int8", "int4")]
    + [("gpt-oss", {}), *((family, {"quantization": "int8"}) for family in ("qwen3.5", "glm-5.2", "nemotron-3"))]
    + [(family, FP8_CACHE) for family in ("gpt-oss", "deepseek-v3", "qwen3.5", "gemma4-shared", "glm-5.2")],
)
def test_a_family_keeps_its_text(family, settings, tmp_path):
    folder = save_model(tmp_path, **FAMILIES[family])
    pair = specjax.load(folder, speculative_draft_model_path=folder, dtype="float32", **settings)
    assert_lossless(pair, [PROMPT] * 2, least_accepted=0.7)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "draft, quantization, cache",
    [
        ("eagle3-safeailab", "fp8", "fp8"),
        ("eagle-safeailab", "int4", "auto"),
        ("dspark-deepspec", "fp8", "auto"),
        ("dflash-zlab", "int8", "fp8"),
        ("dflash2-zlab", "fp8", "fp8"),
        ("domino-specforge", "int4", "auto"),
    ],
)
def test_a_quantised_drafter_is_accepted_and_changes_nothing(draft, quantization, cache):
    target = target_of(draft)
    settings = {"speculative_draft_model_quantization": quantization, "speculative_draft_kv_cache_dtype": cache}
    pair = specjax.load(target, speculative_draft_model_path=draft_path(draft), dtype="float32", **settings)
    assert weight_format(pair.drafter.head) == weight_format(pair.drafter.stack) == quantization
    greedy, _ = assert_lossless(pair, prompts_of(target)[:2], least_accepted=1)
    wanted = outputs_of(target)[0][:24]
    assert greedy[: len(wanted)] == wanted


@pytest.mark.slow
def test_the_engine_serves_everything_quantised_on_a_mesh():
    draft = "dspark-deepspec"
    target, prompt = target_of(draft), prompts_of(target_of(draft))[0]
    quantised = {"quantization": "int8", "dtype": "float32", **FP8_CACHE}
    [plain], _, _ = run_rounds(specjax.load(target, **quantised), [prompt], Shape.chain(0), max_new_tokens=16)
    drafting = {"speculative_draft_model_path": draft_path(draft), "speculative_draft_model_quantization": "int4"}
    sizes = {"tp_size": 2, "cp_size": 2, "max_running_requests": 1, "chunked_prefill_size": 32}
    with Engine(
        target, speculative_num_steps=3, disable_logit_features=True, **quantised, **drafting, **sizes
    ) as engine:
        reply = engine.generate(prompt, {"temperature": 0, "max_new_tokens": 16, "ignore_eos": True})
        info = engine.info()
        arrays = {id(leaf): leaf.addressable_shards[0].data for leaf in jax.tree.leaves(engine.pair)}
    assert reply["output_ids"] == plain and reply["meta_info"]["spec_verify_ct"] < 10
    assert (info["weight_format"], info["draft_weight_format"], info["kv_cache_dtype"]) == ("int8", "int4", "fp8")
    assert info["weight_bytes"] == sum(array.nbytes for array in arrays.values())


def test_pending_keys_are_rounded_as_a_conversion_rounds_them():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    wanted = values.clip(-448, 448).astype(jnp.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(rounded_to_fp8)(values), wanted)


def with_cache_scales(family, scales, **options):
    """The config and the tensors of one layer."""
    config = BASE | FAMILIES[family] | {"num_hidden_layers": 1, "num_nextn_predict_layers": 0} | options
    config["quantization_config"] = {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}
    stored = {f"model.layers.0.self_attn.{letter}_scale": scale for letter, scale in scales.items()}
    return config, draw(model_shapes(config)) | stored


def read_in_units(folder, scales, shards):
    """Checks what the FP8 cache holds. Returns the last stream with an exact cache, and with that one."""

    def prefill(**settings):
        with jax.set_mesh(make_mesh(tp=shards) if shards > 1 else None):
            pair = specjax.load(folder, dtype="float32", **settings)
            state, _ = prefilled(pair, [PROMPT], max_new_tokens=3, chunk_size=16, page_size=8)
            return np.asarray(state.cache.states[0].data[0]), np.asarray(pair.target.read(np.array(PROMPT)).streams[-1])

    (exact, exact_stream), (held, stream) = prefill(), prefill(**FP8_CACHE)
    assert held.dtype == jnp.float8_e4m3fn
    for plane, wanted, scale in zip(held, exact, scales.values(), strict=False):
        units = scale.ravel().repeat(plane.shape[-1] // scale.size)
        saturated = wanted.clip(-448 * units, 448 * units)
        np.testing.assert_allclose(np.float32(plane) * units, saturated, rtol=1 / 16, atol=1e-4)
    return exact_stream, stream


@pytest.mark.parametrize(
    "family, shards", [slow("qwen3-yarn", 1), exhaustive("qwen3-yarn", 4), exhaustive("minimax-m2", 2)]
)
def test_the_cache_holds_keys_in_the_checkpoints_units(family, shards, tmp_path):
    """Keys have a scale for each head, and values one for the layer."""
    scales = {"k": np.float32([[[0.011]], [[0.03]]]), "v": np.array(0.02, "f")}
    exact_stream, stream = read_in_units(save(tmp_path, *with_cache_scales(family, scales)), scales, shards)
    errors = np.linalg.norm(stream - exact_stream, axis=1) / np.linalg.norm(exact_stream, axis=1)
    assert 1e-3 < np.quantile(errors, 0.9) < 0.1  # a token or two may go to another expert


@pytest.mark.exhaustive
def test_a_latent_cache_is_rounded_in_the_units_of_its_keys(tmp_path):
    """The latent serves as keys and as values, so the values' scale has no use."""
    scales = {"k": np.float32([0.011]), "v": np.array(0.02, "f")}
    config, tensors = with_cache_scales("deepseek-v3", scales, rope_scaling=None)
    exact_stream, stream = read_in_units(save(tmp_path, config, tensors), scales, shards=2)

    class Rounded(direct.Direct):
        def as_cached(self, latent):
            return np.float64((latent / scales["k"]).clip(-448, 448).astype(jnp.float8_e4m3fn)) * scales["k"]

    _, after_the_layer, _ = Rounded(config, tensors).streams(PROMPT)
    np.testing.assert_allclose(stream, after_the_layer, atol=2e-4)
    assert np.abs(stream - exact_stream).max() > 0.01


@pytest.mark.exhaustive
def test_layers_without_keys_read_them_in_their_lenders_units(tmp_path):
    """So does Gemma 4's assistant. Powers of two change no rounding but that of subnormal numbers."""
    target = assistants.save_target("gemma4-shared", tmp_path / "target")
    draft = assistants.save_assistant("gemma4-shared", tmp_path / "assistant")
    config = json.loads(Path(target, "config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    tensors = load_file(f"{target}/model.safetensors")

    def drafted(first_scale):
        names = [f"model.layers.{layer}.self_attn.{letter}_scale" for layer in range(3) for letter in "kv"]
        scales = {name: np.float32([first_scale / 2 ** (i % 3)]) for i, name in enumerate(names)}
        folder = save(tmp_path / str(first_scale), config, tensors | scales)
        pair = specjax.load(folder, speculative_draft_model_path=draft, dtype="float32", **FP8_CACHE)
        state, batch = prefilled(pair, [assistants.START], max_new_tokens=8, chunk_size=16, page_size=8)
        keys = np.float32(state.cache.states[0].data[0])
        return keys, specjax.draft(pair, state, batch, Shape.chain(2))[1].logits

    (keys, logits), (larger_keys, same_logits) = drafted(1 / 8), drafted(1 / 16)
    np.testing.assert_allclose(larger_keys, 2 * keys, atol=2**-8)
    np.testing.assert_allclose(same_logits, logits, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name, settings", [("modelopt-fp8", {}), exhaustive("awq", FP8_CACHE)])
def test_the_check_allows_for_fp8_rounding_and_no_more(name, settings):
    target = specjax.load(WRITTEN / name, dtype="float32", **settings).target
    unrounded, greedy = without_fp8_rounding(target), SamplingParams(temperature=0)
    logits = unrounded.logits(unrounded.read(np.array(PROMPT)).streams[-1])
    np.testing.assert_allclose(logits[::4], LIBRARY_LOGITS[name], atol=2e-5)
    assert without_fp8_rounding(unrounded) is unrounded

    best, middling = np.argsort(-logits[-1])[np.array([0, 20])].tolist()
    verdict = check.judge(target, PROMPT, greedy, [best], [best])
    assert (
        verdict.kind == "same" and verdict.tolerance > 100 * check.judge(unrounded, PROMPT, greedy, [best], [best])[3]
    )
    assert check.judge(target, PROMPT, greedy, [middling], [best]).kind == "FAULT"
