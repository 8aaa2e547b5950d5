"""Families with experts, their latent attention and MTP heads, and FP8. `test_models.py` compares their logits."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import ConfigError, Engine, Shape, Tree, make_mesh
from specjax.models.grouped import through_experts
from tests import direct
from tests.checkpoints import (
    BASE,
    FAMILIES,
    HIDDEN,
    LATENT,
    PROMPT,
    VOCAB,
    draw,
    layer_shapes,
    model_shapes,
    save,
    save_model,
    with_latent_attention,
)
from tests.support import EOS, QWEN, prefilled, run_rounds

REFERENCE = np.load(Path(__file__).parent / "data" / "families.npz")
SPARSE = ["qwen3-moe", "glm4-moe", "deepseek-v3", "gpt-oss"]
GLM = BASE | FAMILIES["glm4-moe"]
DEEPSEEK = BASE | FAMILIES["deepseek-v3"] | {"rope_scaling": None, "rms_norm_eps": 1e-6}  # as `direct` computes it
MTP = "model.layers.2."


def swiglu(gate, up):
    return jax.nn.silu(gate) * up


def logits_of(folder, **settings):
    target = specjax.load(folder, dtype="float32", **settings).target
    return target, target.logits(target.read(np.array(PROMPT)).streams[-1])


@pytest.mark.parametrize("tokens, backend", [(3, "reference"), (300, "reference"), (40, "tpu_interpret")])
def test_grouped_products(tokens, backend):
    """Expert 0 takes every token, 39 and 40 are another device's, and 38, which none takes, holds NaN."""
    rng = np.random.default_rng(0)
    x, gate_up, down = (np.float32(rng.normal(size=shape)) for shape in [(tokens, 8), (39, 8, 12), (39, 6, 8)])
    choices = np.array([[0, *rng.choice([-1, *range(1, 38), 39, 40], 3, replace=False)] for _ in range(tokens)])
    gate, up = np.split(np.einsum("th,tkhf->tkf", x, gate_up[choices % 39]), 2, -1)
    wanted = np.einsum("tkf,tkfh->tkh", gate * direct.sigmoid(gate) * up, down[choices % 39])
    wanted *= ((choices >= 0) & (choices < 39))[..., None]
    if backend == "reference":  # a CPU's stand-in for the ragged product does multiply by every expert
        gate_up[38] = down[38] = np.nan
    got = jax.jit(through_experts, static_argnums=(4, 5))(x, choices, (gate_up, down), None, swiglu, backend)
    np.testing.assert_allclose(got, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPARSE)
@pytest.mark.parametrize("shape", [Shape.chain(0), Shape.chain(3), Shape(3, 2, 8)], ids=str)
def test_greedy_ids_match_transformers(name, shape, tmp_path):
    """The model drafts for itself, which is accepted, and then a stranger does, which is not."""
    folders = [save_model(tmp_path / str(seed), seed, **FAMILIES[name]) for seed in (0, 1)]
    for folder, own in zip(folders, (True, False), strict=True):
        pair = specjax.load(folders[0], speculative_draft_model_path=folder, dtype="float32")
        outputs, rounds, _ = run_rounds(pair, [PROMPT], shape, max_new_tokens=40, chunk_size=16)
        assert outputs == [REFERENCE[f"{name}/ids"].tolist()]
        accepted = [done.accepted for _, done in rounds[0]]
        assert min(accepted) >= (shape.steps if shape.topk == 1 else 1) if own else np.mean(accepted) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("config", [GLM, DEEPSEEK], ids=["glm4-moe", "deepseek-v3"])
def test_mtp_drafts_match_a_direct_computation(config, tmp_path):
    tensors = draw(model_shapes(config))
    pair = specjax.load(save(tmp_path, config, tensors), speculative_algorithm="MTP", dtype="float32")
    [output], [rounds], _ = run_rounds(pair, [PROMPT], Shape.chain(3), max_new_tokens=6, chunk_size=16)
    known = 1
    for tree, done in rounds:
        wanted = direct.mtp(direct.Direct(config, tensors), PROMPT + output[:known], 3)
        np.testing.assert_allclose(tree.logits, wanted, atol=2e-4)
        known += int(done.counts)


@pytest.mark.slow
def test_an_eagle3_draft_with_latent_attention_matches_a_direct_computation(tmp_path):
    target = BASE | {"model_type": "llama"}
    config = BASE | LATENT | {"model_type": "deepseek_v3", "q_lora_rank": None, "rms_norm_eps": 1e-6}
    config |= {"num_hidden_layers": 1, "draft_vocab_size": VOCAB, "eagle_aux_hidden_state_layer_ids": [0, 1]}
    shapes = layer_shapes("layers.0", norms=("input_layernorm", "hidden_norm"))
    shapes = with_latent_attention(shapes, "layers.0", None, 2 * HIDDEN)
    tensors = draw(model_shapes(target)), draw(shapes | {"fc.weight": (HIDDEN, 2 * HIDDEN), "norm.weight": (HIDDEN,)})
    folders = save(tmp_path / "target", target, tensors[0]), save(tmp_path / "draft", config, tensors[1])
    pair = specjax.load(folders[0], speculative_draft_model_path=folders[1], dtype="float32")
    state, batch = prefilled(pair, [PROMPT], chunk_size=16)
    _, tree = specjax.draft(pair, state, batch, Shape.chain(3))

    model, draft = direct.Direct(target, tensors[0]), direct.Direct(config, tensors[1])
    wanted = direct.eagle(draft, draft.borrow(model), [*PROMPT, int(tree.tokens[0, 0])], 3, model.streams(PROMPT)[:2])
    np.testing.assert_allclose(tree.logits[0], wanted, atol=2e-4)


@pytest.mark.slow
def test_the_latent_cache_equals_a_fresh_prefill_after_every_accepted_length(tmp_path):
    """Request i accepts i drafts, each the later of two siblings."""
    pair = specjax.load(save_model(tmp_path, **FAMILIES["deepseek-v3"]), dtype="float32")
    right, sizes = REFERENCE["deepseek-v3/ids"][:4], {"chunk_size": 32, "page_size": 4}
    state, batch = prefilled(pair, [PROMPT] * 4, max_new_tokens=11, **sizes)
    tokens = np.tile(right.repeat(2)[1:], (4, 1))
    tokens[:, 1::2] = (tokens[:, 1::2] + 1) % VOCAB
    parents = np.tile([0, 0, 0, 2, 2, 4, 4], (4, 1))
    state, done = specjax.verify(pair, state, batch, Tree(tokens, parents, np.zeros((4, 7), "f"), 2 * np.arange(4) + 1))
    assert done.accepted.tolist() == [0, 1, 2, 3]
    texts = [PROMPT + right[: i + 1].tolist() for i in range(4)]
    fresh, _ = prefilled(pair, texts, max_new_tokens=7, **sizes)
    assert state.cache.data.shape[1::3] == (1, 28), "one plane, of the rank and the part that turns"
    np.testing.assert_allclose(state.cache.data, fresh.cache.data, atol=1e-4)


def with_a_fitted_head(shift):
    """GLM's tensors, with an MTP layer that adds nothing and a projection fitted by least squares.

    It learns the feature at t + 1 from that at t and the token at t + `shift`.
    """
    tensors = draw(model_shapes(GLM))
    tensors |= {k: 0 * v for k, v in tensors.items() if k.startswith(MTP) and ("o_proj" in k or "down_proj" in k)}
    tensors[f"{MTP}shared_head.norm.weight"] = tensors["model.norm.weight"]
    model, inputs, wanted = direct.Direct(GLM, tensors), [], []
    for text in np.random.default_rng(1).integers(VOCAB, size=(100, 24)):
        *_, last, features = model.streams(text)
        inputs.append(direct.mtp_inputs(model, text[shift:][:23], features[:-1]))
        wanted.append(last[1:])
    fitted = np.linalg.lstsq(np.concatenate(inputs), np.concatenate(wanted))[0].T
    return tensors | {f"{MTP}eh_proj.weight": np.ascontiguousarray(fitted, np.float32)}


@pytest.mark.slow
def test_a_fitted_mtp_head_is_accepted_and_a_shifted_one_is_not(tmp_path):
    prompts, shares = np.random.default_rng(2).integers(VOCAB, size=(200, 16)).tolist(), []
    for shift in (1, 0):
        folder = save(tmp_path / str(shift), GLM, with_a_fitted_head(shift))
        pair = specjax.load(folder, speculative_algorithm="NEXTN", dtype="float32")
        state, batch = prefilled(pair, prompts, max_new_tokens=8, chunk_size=16)
        shares.append(np.mean(specjax.decode_step(pair, state, batch, Shape.chain(1))[1].accepted))
    print(shares)
    assert shares[0] > 15 / VOCAB and shares[0] > 2 * shares[1]


@pytest.mark.slow
@pytest.mark.parametrize("name, groups", [("qwen3-moe", 1), ("glm4-moe", 2), ("deepseek-v3", 4), ("gpt-oss", 2)])
def test_split_experts_give_the_same_logits(name, groups, tmp_path):
    folder = save_model(tmp_path, **FAMILIES[name])
    with jax.set_mesh(make_mesh(tp=4)):
        target, split = logits_of(folder, ep_size=groups)
    np.testing.assert_allclose(split, logits_of(folder)[1], atol=1e-4)
    down, mixture = target.stack.blocks[-1].mlp.routed.weights[1][...], target.config.mixture
    assert down.addressable_shards[0].data.shape == (mixture.count // groups, mixture.width * groups // 4, HIDDEN)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPARSE)
def test_the_engine_serves_experts_on_a_mesh(name, tmp_path):
    config = BASE | FAMILIES[name] | {"eos_token_id": EOS}
    folder = save(tmp_path, config, with_a_fitted_head(1) if "glm" in name else draw(model_shapes(config)))
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{QWEN}/{file}", folder)
    draft = {"speculative_algorithm": "EAGLE"} if "glm" in name else {"speculative_draft_model_path": folder}
    sizes = {"tp_size": 2, "ep_size": 2, "max_running_requests": 1, "chunked_prefill_size": 16}
    sizes["dp_size" if "moe" in name else "cp_size"] = 2
    tree = {"speculative_num_steps": 3, "speculative_eagle_topk": 3, "speculative_num_draft_tokens": 8}
    with Engine(folder, dtype="float32", disable_logit_features=True, **draft, **sizes, **tree) as engine:
        replies = engine.generate([PROMPT] * 3, {"temperature": 0, "max_new_tokens": 40, "ignore_eos": True})
    for reply in replies:
        assert reply["output_ids"] == REFERENCE[f"{name}/ids"].tolist()
        assert reply["meta_info"]["spec_verify_ct"] == replies[0]["meta_info"]["spec_verify_ct"] < 33


def test_a_checkpoint_without_its_mtp_layer_still_loads(tmp_path):
    tensors = draw(model_shapes(GLM))
    folder = save(tmp_path, GLM, {name: tensor for name, tensor in tensors.items() if not name.startswith(MTP)})
    assert specjax.load(folder).drafter.name == "NONE"
    with pytest.raises(ConfigError, match="has no MTP layer"):
        specjax.load(folder, speculative_algorithm="NEXTN")
    del tensors[f"{MTP}mlp.experts.7.up_proj.weight"]
    with pytest.raises(ConfigError, match=r"layers\.2\.mlp\.experts\.7\.up_proj\.weight is missing"):
        specjax.load(save(tmp_path, GLM, tensors), speculative_algorithm="NEXTN")


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"speculative_algorithm": "NEXTN"}, "has no MTP layer"),
        ({"speculative_algorithm": "NEXTN", "speculative_draft_model_path": "other"}, "target's checkpoint"),
        ({"ep_size": 2}, "has no experts"),
    ],
)
def test_a_dense_model_refuses_what_it_lacks(settings, message):
    with pytest.raises(ConfigError, match=message):
        specjax.load(QWEN, **settings)


@pytest.mark.parametrize("shards", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_fp8_loads_as_its_values_times_its_scales(shards, tmp_path):
    """Blocks of 12 by 7 divide no matrix and no shard."""
    config, rng = BASE | FAMILIES["qwen3-moe"], np.random.default_rng(0)
    plain = draw(model_shapes(config))
    packed = dict(plain)
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        rows, columns = plain[name].shape
        scales = np.float32(rng.uniform(0.002, 0.01, (-(-rows // 12), -(-columns // 7))))
        spread = np.kron(scales, np.ones((12, 7), "f"))[:rows, :columns]
        packed[name], packed[f"{name}_scale_inv"] = (plain[name] / spread).clip(-448, 448), scales
        packed[name] = packed[name].astype(jnp.float8_e4m3fn)
        plain[name] = np.float32(packed[name]) * spread
    fp8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [12, 7]}}
    folders = save(tmp_path / "fp8", config | fp8, packed), save(tmp_path / "plain", config, plain)
    with jax.set_mesh(make_mesh(tp=shards) if shards > 1 else None):
        ours, theirs = (jax.tree.leaves(specjax.load(folder, dtype="float32")) for folder in folders)
    assert all(np.array_equal(a, b) for a, b in zip(ours, theirs, strict=True))

    del packed["model.layers.0.self_attn.q_proj.weight_scale_inv"]
    with pytest.raises(ConfigError, match=r"q_proj\.weight is quantised .* no scales"):
        specjax.load(save(tmp_path / "fp8", config | fp8, packed))
