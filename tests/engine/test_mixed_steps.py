"""Prompts that are read in the same pass as other requests' trees, on every kind of layer and mesh."""

import numpy as np
import pytest

from specjax import Engine
from specjax.engine.runner import plan
from tests.support.checkpoints import BASE, FAMILIES, PROMPT, draw, model_shapes, save, save_model
from tests.support.families import GREEDY, REFERENCE, TREE, with_tokenizer
from tests.support.marks import exhaustive
from tests.support.staggered import one_after_another

SIZES = {"max_running_requests": 3, "chunked_prefill_size": 16, "page_size": 8, "max_total_tokens": 104}
KINDS = ["qwen3-moe", "deepseek-v3", "gpt-oss", "qwen3-next", "gemma3-text", "minimax-m2", "gemma4-shared", "mistral4"]
KINDS += ["glm-5.2", "nemotron-3"]
MESHES = [
    ("qwen3-moe", {"tp_size": 2, "dp_size": 2, "ep_size": 4}),
    ("deepseek-v3", {"tp_size": 2, "cp_size": 2}),
    ("qwen3.5", {"tp_size": 2, "cp_size": 2}),
    ("gpt-oss", {"tp_size": 2, "dp_size": 2}),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, mesh",
    [("qwen3.5", {}), *(exhaustive(name, {}) for name in KINDS), *(exhaustive(*case) for case in MESHES)],
    ids=str,
)
def test_requests_that_join_a_running_batch_get_their_solo_ids(name, mesh, tmp_path, monkeypatch):
    """The greedy ones go on as transformers did. The model drafts for itself, so a wrong state would show as well."""
    monkeypatch.setattr(plan, "_buckets", lambda largest, cpu: (largest,))  # fewer programs to compile
    folder = with_tokenizer(save_model(tmp_path, **FAMILIES[name]))
    text = PROMPT + REFERENCE[f"{name}/ids"].tolist()
    seeded = GREEDY | {"temperature": 1.5, "sampling_seed": 7}
    prompts = [PROMPT, PROMPT[::-1], text[:30], text[5:9], text[:43], PROMPT[3:]]
    params = [seeded if index % 2 else GREEDY for index in range(len(prompts))]
    for index in (0, 2, 4):
        params[index] = GREEDY | {"max_new_tokens": len(text) - len(prompts[index])}

    options = {"dtype": "float32", "disable_logit_features": True, "speculative_draft_model_path": folder}
    with Engine(folder, **options, **SIZES, **TREE, **mesh) as engine:
        outputs, metas = one_after_another(engine, prompts, params)
        totals = engine._worker.loop.totals
        assert totals.mixed >= 4
        assert engine.stats().preemptions or "dp_size" in mesh
        assert totals.tokens > 1.8 * totals.passes
        mixed = totals.mixed
        assert engine.flush_cache(60)
        alone = [engine.generate(prompt, own) for prompt, own in zip(prompts, params, strict=True)]
        assert totals.mixed == mixed
    assert outputs == [reply["output_ids"] for reply in alone]
    assert [prompts[index] + outputs[index] for index in (0, 2, 4)] == [text] * 3
    assert metas[0]["spec_correct_drafts_histogram"] == alone[0]["meta_info"]["spec_correct_drafts_histogram"]


@pytest.mark.slow
@pytest.mark.parametrize("cache, mesh", [("fp8", {}), exhaustive("auto", {"tp_size": 2, "dp_size": 2})], ids=str)
def test_a_mixed_pass_draws_plain_requests_tokens_under_the_checkpoints_cache_scales(
    cache, mesh, tmp_path, monkeypatch
):
    monkeypatch.setattr(plan, "_buckets", lambda largest, cpu: (largest,))
    config = BASE | FAMILIES["qwen3-yarn"] | {"num_hidden_layers": 1}
    config["quantization_config"] = {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}
    scales = {f"model.layers.0.self_attn.{letter}_scale": np.array(0.02, "f") for letter in "kv"}
    folder = with_tokenizer(save(tmp_path, config, draw(model_shapes(config)) | scales))
    prompts = [PROMPT, PROMPT[::-1], PROMPT[5:], PROMPT[:9], PROMPT[3:], PROMPT[:4]]
    options = [{}, {"temperature": 1.5, "sampling_seed": 7}, {"repetition_penalty": 3}] * 2
    params = [GREEDY | own for own in options]
    with Engine(folder, dtype="float32", kv_cache_dtype=cache, **SIZES, **mesh) as engine:
        outputs, _ = one_after_another(engine, prompts, params)
        assert engine._worker.loop.totals.mixed >= 4
        assert engine.flush_cache(60)
        assert outputs == [engine.generate(*request)["output_ids"] for request in zip(prompts, params, strict=True)]
