"""Each family's logits against transformers', and configs that are refused."""

import json

import numpy as np
import pytest

import specjax
from specjax import ConfigError, Shape
from specjax.layers.mlp import MLPConfig
from specjax.layers.moe import MoEConfig
from specjax.models.registry import read_config
from tests.support.checkpoints import BASE, FAMILIES, OTHERS, PROMPT, draw, model_shapes, save, save_model
from tests.support.conformance import LLAMA, QWEN, expected
from tests.support.paths import DATA
from tests.support.rounds import run_rounds

REFERENCE = np.load(DATA / "families.npz")


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(name, tmp_path):
    target = specjax.load(save_model(tmp_path, shards=3, **FAMILIES[name]), dtype="float32").target
    text = np.array(PROMPT + REFERENCE[f"{name}/ids"][:-1].tolist())
    logits = target.logits(target.read(text).streams[-1])
    # Logits reach 10. A recurrent model's worst row is off by 6e-5 or 1.3e-4, by the order of the compiled sums.
    np.testing.assert_allclose(logits[::4], REFERENCE[f"{name}/logits"], atol=2e-4)


def test_longrope_takes_its_long_factors_only_for_a_longer_context(tmp_path):
    folder = save_model(tmp_path, **OTHERS["phi3-long"])
    short = specjax.load(folder, dtype="float32")
    assert short.target.config.context_length == 16
    with pytest.raises(specjax.RequestError, match="past 16 tokens the target needs RoPE's long factors"):
        specjax.start(short, [PROMPT])
    target = specjax.load(folder, dtype="float32", context_length=256).target
    logits = target.logits(target.read(np.array(PROMPT + REFERENCE["phi3-long/ids"][:-1].tolist())).streams[-1])
    np.testing.assert_allclose(logits[::4], REFERENCE["phi3-long/logits"], atol=2e-4)


@pytest.mark.parametrize(
    "name, missing",
    [
        ("mixtral", "model.layers.1.block_sparse_moe.experts.2.w3.weight"),
        ("gpt-oss", "model.layers.0.mlp.router.bias"),
        ("nemotron-h", "backbone.layers.1.mixer.up_proj.weight"),
        ("phi3", "model.layers.1.self_attn.qkv_proj.weight"),
        ("gemma3", "language_model.model.layers.0.post_feedforward_layernorm.weight"),
    ],
)
def test_a_missing_tensor_has_its_stored_name(name, missing, tmp_path):
    tensors = draw(model_shapes(BASE | FAMILIES[name]))
    del tensors[missing]
    with pytest.raises(ConfigError, match=f"tensor {missing} is missing"):
        specjax.load(save(tmp_path, BASE | FAMILIES[name], tensors))


@pytest.mark.parametrize("folder", [LLAMA, QWEN])
def test_logprobs_match_the_conformance_targets(folder):
    target, case = specjax.load(folder, dtype="float32").target, expected(folder)["cases"][0]
    logits = np.float64(target.logits(target.read(np.array(case["prompt_ids"] + case["output_ids"])).streams[-1]))
    logprobs = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[len(case["prompt_ids"]) - 1 : -1]
    np.testing.assert_allclose(logprobs[range(len(logprobs)), case["output_ids"]], case["logprobs"], atol=1e-4)


@pytest.mark.parametrize("shape", [Shape.chain(5), Shape(5, 2, 24)], ids=str)
def test_hazard_18_a_window_follows_positions(shape, tmp_path):
    folder = save_model(tmp_path, **FAMILIES["mistral-window"])
    pair = specjax.load(folder, speculative_draft_model_path=folder, dtype="float32")
    outputs, rounds, _ = run_rounds(pair, [PROMPT], shape, max_new_tokens=40, chunk_size=16, page_size=4)
    assert outputs == [REFERENCE["mistral-window/ids"].tolist()]
    # The model drafts for itself, so only a draft whose own window is wrong is ever rejected.
    accepted = [done.accepted for _, done in rounds[0]]
    assert min(accepted) >= (5 if shape.topk == 1 else 1)
    assert shape.topk == 1 or any(done.path.max() > done.accepted for _, done in rounds[0])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2' is not supported .* --model-family"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_type 'longrope'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "for each layer type"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"hidden_size": "32"}, "hidden_size must be"),
        ({"index_topk": 2048}, "sparse indexer .* for model_type 'llama'"),
        (FAMILIES["glm-5.2"] | {"index_topk_pattern": "SFFF"}, "must list full or shared 4 times, and begin with full"),
        (FAMILIES["glm-5.2"] | {"indexer_types": ["full"]}, "must list full or shared 4 times"),
        (FAMILIES["glm-5.2"] | {"index_head_dim": 6}, "index_head_dim 6 is below"),
        (FAMILIES["deepseek-v3.2"] | {"q_lora_rank": None}, "q_lora_rank must be"),
        (FAMILIES["nemotron-3"] | {"hybrid_override_pattern": "MX*"}, "hybrid_override_pattern must be made of"),
        (FAMILIES["nemotron-3"] | {"hybrid_override_pattern": "MEM"}, "some of attention"),
        (FAMILIES["nemotron-3"] | {"mtp_hybrid_override_pattern": "ME"}, "mtp_hybrid_override_pattern ME is not"),
        (FAMILIES["nemotron-h"] | {"mlp_hidden_act": "silu"}, "mlp_hidden_act 'silu' is not supported"),
        (FAMILIES["nemotron-h"] | {"mlp_bias": True}, "mlp_bias True is not supported"),
        (FAMILIES["nemotron-h"] | {"n_groups": 5}, "n_groups must divide"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers must have"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 5.0}}, "under sliding_attention"),
        ({"model_type": "mixtral", "num_local_experts": 1}, "cannot give each token 2"),
        (FAMILIES["qwen3-next"] | {"hidden_act": "gelu_new"}, "hidden_act 'gelu_new' is not supported in recurrent"),
        (FAMILIES["qwen3.5"] | {"hidden_act": "gelu_new"}, "hidden_act 'gelu_new' is not supported in recurrent"),
        (FAMILIES["qwen3-next"] | {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid' is not supported"),
        (FAMILIES["gemma4-moe"] | {"rope_scaling": {"rope_type": "linear", "factor": 8}}, "rope_scaling is not"),
        (FAMILIES["mistral4"] | {"scoring_func": "sigmoid"}, "scoring_func must be softmax"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
    ],
)
def test_a_config_that_is_not_built_is_refused(options, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(BASE | {"model_type": "llama"} | options))
    with pytest.raises(ConfigError, match=message):
        specjax.load(tmp_path)


@pytest.mark.parametrize("name", ["qwen3-moe", "glm4-moe", "deepseek-v3", "qwen3-next", "qwen3.5-moe"])
def test_an_experts_width_is_not_the_dense_layers(name):
    config = BASE | FAMILIES[name]
    del config["moe_intermediate_size"]
    with pytest.raises(ConfigError, match="moe_intermediate_size must be"):
        read_config(config, name)


@pytest.mark.parametrize("name", ["gpt-oss", "mixtral"])
def test_experts_as_wide_as_intermediate_size_obey_no_other_key(name):
    config = BASE | FAMILIES[name] | {"moe_intermediate_size": 4}
    assert {experts.width for experts in read_config(config, name).parts(MoEConfig)} == {config["intermediate_size"]}


def test_only_the_families_that_have_mlp_bias_obey_it():
    accepting = {name: options for name, options in FAMILIES.items() if options["model_type"] != "nemotron_h"}
    models = {name: read_config(BASE | options | {"mlp_bias": True}, name) for name, options in accepting.items()}
    biased = {name for name, model in models.items() if any(mlp.bias for mlp in model.parts(MLPConfig))}
    assert biased == {"llama3-tied", "llama-biased-linear", "smollm3"}


@pytest.mark.parametrize("name", ["gemma3", "gemma3-text"])
def test_float16_is_refused_where_it_overflows(name, tmp_path):
    gemma = save_model(tmp_path / "gemma", **FAMILIES[name])
    message = "gemma is a gemma3.* model, which overflows in float16"
    with pytest.raises(ConfigError, match=message):
        specjax.load(gemma, dtype="half")
    with pytest.raises(ConfigError, match=message):
        specjax.load(save_model(tmp_path / "llama"), speculative_draft_model_path=gemma, dtype="float16")
