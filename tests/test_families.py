"""The families with experts, latent attention or recurrent layers, under speculation."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from specjax import ConfigError, Engine, Shape, Tree
from specjax.models.experts import Routed
from specjax.training.forward import read
from specjax.training.rows import Rows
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
)  # fmt: skip
from tests.support import QWEN, exhaustive, prefilled, run_rounds

REFERENCE = np.load(Path(__file__).parent / "data" / "families.npz")
CONFIGS = {name: BASE | options for name, options in FAMILIES.items()}
NAMES = ["qwen3-moe", "glm4-moe", "deepseek-v3", "gpt-oss", "qwen3-next", "qwen3.5", "qwen3.5-moe"]
GREEDY = {"temperature": 0, "max_new_tokens": 40, "ignore_eos": True}


def families(*in_ci, among=NAMES):
    return pytest.mark.parametrize("name", [name if name in in_ci else exhaustive(name) for name in among])


def with_tokenizer(folder):
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{QWEN}/{file}", folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("shape", [exhaustive(Shape.chain(0)), exhaustive(Shape.chain(3)), Shape(3, 2, 8)], ids=str)
@families("qwen3.5")
def test_greedy_ids_match_transformers(name, shape, tmp_path):
    """The model drafts for itself, which is accepted, and then a stranger does, which is not."""
    folders = [save_model(tmp_path / str(seed), seed, **FAMILIES[name]) for seed in (0, 1)]
    for folder in folders:
        pair = specjax.load(folders[0], speculative_draft_model_path=folder, dtype="float32")
        outputs, [rounds], _ = run_rounds(pair, [PROMPT], shape, max_new_tokens=40, chunk_size=16, page_size=8)
        assert outputs == [REFERENCE[f"{name}/ids"].tolist()]
        accepted = [done.accepted for _, done in rounds]
        if folder != folders[0]:
            assert np.mean(accepted) < 0.5
        elif shape.topk == 1:
            assert min(accepted) == shape.steps
        else:  # each node's score is the target's own, so every level of the draft's tree saw the right past
            tree, text = rounds[0][0], [*PROMPT, outputs[0][0]]
            path = [int(jax.tree.map(lambda x: x[None], tree).ancestors()[0].sum(1).argmax())]
            while tree.parents[path[0]]:
                path.insert(0, int(tree.parents[path[0]]))
            tokens = np.pad([*text, *tree.tokens[path]], (0, 3 - len(path)))
            logits = pair.target.logits(pair.target.read(tokens).streams[-1])
            logprobs = np.asarray(jax.nn.log_softmax(logits))[len(text) - 1 :]
            assert len(path) > 1 and min(accepted) >= 1
            assert tree.scores[path[-1]] == pytest.approx(
                logprobs[np.arange(len(path)), tree.tokens[path]].sum(), abs=1e-3
            )


@pytest.mark.slow
@pytest.mark.parametrize("name, page_size", [("deepseek-v3", 4), ("qwen3.5", 4), exhaustive("qwen3-next", 1)])
def test_the_state_equals_a_fresh_prefills_after_every_accepted_length(name, page_size, tmp_path):
    """Request i accepts i drafts, each the later of two siblings. The last crosses into a new page."""
    pair = specjax.load(save_model(tmp_path, **FAMILIES[name]), dtype="float32")
    right, sizes = REFERENCE[f"{name}/ids"][:4], {"chunk_size": 16, "page_size": page_size}
    state, batch = prefilled(pair, [PROMPT] * 4, max_new_tokens=11, **sizes)
    tokens = np.tile(right.repeat(2)[1:], (4, 1))
    tokens[:, 1::2] = (tokens[:, 1::2] + 1) % VOCAB
    tree = Tree(tokens, np.tile([0, 0, 0, 2, 2, 4, 4], (4, 1)), np.zeros((4, 7), "f"), 2 * np.arange(4) + 1)
    state, done = specjax.verify(pair, state, batch, tree, budget=16)
    assert done.accepted.tolist() == [0, 1, 2, 3]
    fresh, _ = prefilled(pair, [PROMPT + right[: i + 1].tolist() for i in range(4)], max_new_tokens=7, **sizes)
    assert state.cache.data.shape[1::3] == ((1, 28) if name == "deepseek-v3" else (2, 32))
    for ours, theirs in zip(jax.tree.leaves(state.cache), jax.tree.leaves(fresh.cache), strict=True):
        assert abs(theirs).max() > 0.1
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.slow
def test_a_recurrent_state_survives_tiles_hits_and_preemption(tmp_path):
    """A prompt that begins the reference text must go on as transformers did. Pages end inside tiles."""
    folder, text = (
        with_tokenizer(save_model(tmp_path, **FAMILIES["qwen3.5"])),
        PROMPT + REFERENCE["qwen3.5/ids"].tolist(),
    )
    sizes = {"max_running_requests": 2, "chunked_prefill_size": 64, "page_size": 12, "max_total_tokens": 72}
    draft = {"speculative_draft_model_path": folder, "speculative_num_steps": 3, "disable_logit_features": True}
    with Engine(folder, dtype="float32", **sizes, **draft) as engine:
        replies = [engine.generate(text[:48], GREEDY | {"max_new_tokens": 13}) for _ in range(2)]
        assert [reply["output_ids"] for reply in replies] == [text[48:]] * 2
        cold, hit = (reply["meta_info"] for reply in replies)
        assert (cold["cached_tokens"], hit["cached_tokens"]) == (0, 36)
        assert cold["spec_verify_ct"] == hit["spec_verify_ct"] == 3
        alone = engine.generate(PROMPT[::-1], GREEDY)["output_ids"]
        replies = engine.generate([PROMPT[::-1], PROMPT], GREEDY)
        assert [reply["output_ids"] for reply in replies] == [alone, text[21:]]
        assert engine._worker.core.ranks.schedulers[0].preemptions


def as_glm(tensors):
    """A Qwen's MTP layer under GLM's names, with its gains as they apply."""
    names = {
        "fc": "eh_proj",
        "pre_fc_norm_embedding": "enorm",
        "pre_fc_norm_hidden": "hnorm",
        "norm": "shared_head.norm",
    }
    renamed = {f"mtp.{old}.weight": f"layers.3.{new}.weight" for old, new in names.items()}
    return {
        renamed.get(name, name).replace("mtp.layers.0", "layers.3").replace("language_model.", ""): x + ("norm" in name)
        for name, x in tensors.items()
    }


def features_of(target, text):
    return np.float64(target.norm(target.read(np.pad(text, (0, 32 - len(text)))).streams[-1])[: len(text)])


@pytest.mark.slow
@families("qwen3.5", among=["glm4-moe", "deepseek-v3", "qwen3.5"])
def test_mtp_drafts_match_a_direct_computation(name, tmp_path):
    config = CONFIGS[name] | {"rope_scaling": None, "rms_norm_eps": 1e-6}  # as `direct` computes it
    tensors = draw(model_shapes(config))
    pair = specjax.load(save(tmp_path, config, tensors), speculative_algorithm="MTP", dtype="float32")
    [output], [rounds], _ = run_rounds(pair, [PROMPT], Shape.chain(3), max_new_tokens=6, chunk_size=16)
    model, known = direct.Direct(config, as_glm(tensors) if "qwen" in name else tensors), 1
    for tree, done in rounds:
        text = PROMPT + output[:known]
        np.testing.assert_allclose(
            tree.logits, direct.mtp(model, text, 3, features_of(pair.target, text[:-1])), atol=2e-4
        )
        known += int(done.counts)


def with_a_fitted_head(name, folder, shift=1, gain=1):
    """Saves the family's model with an MTP layer that adds nothing, and a projection fitted by least squares.

    It learns the feature at t + 1 from that at t and the token at t + `shift`. `gain` scales the embedding.
    """
    config, qwen = CONFIGS[name], "qwen" in name
    tensors, layer = draw(model_shapes(config)), "mtp." if qwen else "model.layers.2."
    tensors |= {k: 0 * v for k, v in tensors.items() if k.startswith(layer) and ("o_proj" in k or "down_proj" in k)}
    tensors |= {k: gain * v for k, v in tensors.items() if "embed_tokens" in k}
    final = next(v for k, v in tensors.items() if k.endswith("model.norm.weight"))
    tensors[f"{layer}norm.weight" if qwen else f"{layer}shared_head.norm.weight"] = final
    target = specjax.load(save(folder, config, tensors), dtype="float32").target
    model, inputs, wanted = direct.Direct(config, as_glm(tensors) if qwen else tensors), [], []
    for text in np.random.default_rng(1).integers(VOCAB, size=(100, 24)):
        features = features_of(target, text)
        inputs.append(direct.mtp_inputs(model, text[shift:][:23], features[:-1]))
        wanted.append(features[1:] / model.w["norm.weight"])
    fitted = np.ascontiguousarray(np.linalg.lstsq(np.concatenate(inputs), np.concatenate(wanted))[0].T, np.float32)
    return save(folder, config, tensors | {f"{layer}fc.weight" if qwen else f"{layer}eh_proj.weight": fitted})


@pytest.mark.slow
def test_a_fitted_mtp_head_is_accepted_and_a_shifted_one_is_not(tmp_path):
    prompts, shares = np.random.default_rng(2).integers(VOCAB, size=(200, 16)).tolist(), []
    for shift in (1, 0):
        folder = with_a_fitted_head("glm4-moe", tmp_path / str(shift), shift, gain=30)  # so that a token decides much
        pair = specjax.load(folder, speculative_algorithm="NEXTN", dtype="float32")
        state, batch = prefilled(pair, prompts, max_new_tokens=8, chunk_size=16)
        shares.append(np.mean(specjax.decode_step(pair, state, batch, Shape.chain(1))[1].accepted))
    assert shares[0] > 0.4 and shares[1] < 0.15, "chance is 0.01"


@pytest.mark.slow
@families("deepseek-v3")
def test_the_engine_serves_a_tree_on_a_mesh(name, tmp_path):
    """From the family's MTP layer, or else from a copy of itself."""
    if name in ("qwen3-moe", "gpt-oss"):
        draft = {"speculative_draft_model_path": save_model(tmp_path, **FAMILIES[name])}
    else:
        with_a_fitted_head(name, tmp_path)
        draft = {"speculative_algorithm": "EAGLE"}
    sizes = {"tp_size": 2, "cp_size" if name in ("gpt-oss", "deepseek-v3", "qwen3.5") else "dp_size": 2}
    sizes |= {"ep_size": 1 + (name != "qwen3.5"), "max_running_requests": 1, "chunked_prefill_size": 16, "page_size": 8}
    tree = {"speculative_num_steps": 3, "speculative_eagle_topk": 3, "speculative_num_draft_tokens": 8}
    with Engine(
        with_tokenizer(tmp_path), dtype="float32", disable_logit_features=True, **draft, **sizes, **tree
    ) as engine:
        replies = engine.generate([PROMPT] * 3, GREEDY)
    for reply in replies:
        assert reply["output_ids"] == REFERENCE[f"{name}/ids"].tolist()
        assert reply["meta_info"]["spec_verify_ct"] == replies[0]["meta_info"]["spec_verify_ct"] < 36


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, compared", [("deepseek-v3", False), exhaustive("deepseek-v3", True), exhaustive("qwen3-moe", True)]
)
def test_ranks_share_the_experts_and_nothing_else(name, compared, tmp_path):
    """One rank is idle, then its request holds NaN, and then it prefills while the other decodes."""
    if name == "qwen3-moe":  # this draft reads in loops, whose turns differ from rank to rank
        draft = {"speculative_draft_model_path": save_model(tmp_path / "draft", **FAMILIES[name])}
        save_model(tmp_path, **FAMILIES[name])
    else:
        with_a_fitted_head(name, tmp_path)
        draft = {"speculative_algorithm": "NEXTN"}
    wanted, tensors = REFERENCE[f"{name}/ids"].tolist(), load_file(tmp_path / "model.safetensors")
    poison = max(set(range(VOCAB)) - {*PROMPT, *wanted})
    tensors["model.embed_tokens.weight"][poison], tensors["lm_head.weight"][poison] = np.nan, 0
    save(with_tokenizer(tmp_path), CONFIGS[name], tensors)

    def run(**mesh):
        sizes = {"max_running_requests": 1, "chunked_prefill_size": 16, "page_size": 8}
        sizes |= {"speculative_num_steps": 3, "speculative_eagle_topk": 3, "speculative_num_draft_tokens": 8}
        with Engine(tmp_path, dtype="float32", disable_logit_features=True, **draft, **sizes, **mesh) as engine:
            replies, failed = [engine.generate(PROMPT, GREEDY)], []
            engine.submit([engine.prepare([poison, *PROMPT * 9], GREEDY)], lambda _, part: failed.append(part))
            replies += [engine.generate(PROMPT, GREEDY), *engine.generate([PROMPT, PROMPT + wanted[:30]], GREEDY)]
            assert "NaN" in failed[0]["meta_info"]["finish_reason"]["message"]
            parts = jax.tree.leaves(engine.pair, is_leaf=lambda part: isinstance(part, Routed))
        shares = [len(x.weights[0][...].addressable_shards[0].data) for x in parts if isinstance(x, Routed)]
        return [(reply["output_ids"], reply["meta_info"]["spec_verify_ct"]) for reply in replies], shares

    results, shares = run(tp_size=2, dp_size=2, ep_size=4)
    alone, beside_nan, beside_prefill, longer = results
    assert alone == beside_nan == beside_prefill and alone[0] == wanted and alone[1] < 36
    assert longer[0][:10] == wanted[30:]
    count = CONFIGS[name].get("num_experts") or CONFIGS[name]["n_routed_experts"]
    assert shares == ([count // 4] * 2 + [count // 2] * 2 if name == "qwen3-moe" else [count // 4] * 2)
    assert not compared or run()[0] == results


@pytest.mark.slow
@families(among=["deepseek-v3", "gpt-oss"])
def test_eagle3_drafts_for_them_and_with_latent_attention(name, tmp_path):
    config = BASE | LATENT | {"model_type": "deepseek_v3", "q_lora_rank": None, "rms_norm_eps": 1e-6}
    config |= {"num_hidden_layers": 1, "draft_vocab_size": VOCAB, "eagle_aux_hidden_state_layer_ids": [0, 1]}
    shapes = layer_shapes("layers.0", norms=("input_layernorm", "hidden_norm"))
    shapes = with_latent_attention(shapes, "layers.0", None, 2 * HIDDEN)
    tensors = draw(shapes | {"fc.weight": (HIDDEN, 2 * HIDDEN), "norm.weight": (HIDDEN,)})
    folders = save_model(tmp_path / "target", **FAMILIES[name]), save(tmp_path / "draft", config, tensors)
    pair = specjax.load(folders[0], speculative_draft_model_path=folders[1], dtype="float32")
    _, tree = specjax.draft(pair, *prefilled(pair, [PROMPT], chunk_size=16), Shape.chain(3))

    draft, taps = direct.Direct(config, tensors), list(map(np.float64, pair.target.read(np.array(PROMPT)).streams[:2]))
    ids = draft.borrow(direct.Direct(CONFIGS[name], draw(model_shapes(CONFIGS[name]))))
    wanted = direct.eagle(draft, ids, [*PROMPT, int(tree.tokens[0, 0])], 3, taps)
    np.testing.assert_allclose(tree.logits[0], wanted, atol=2e-4)


@pytest.mark.slow
@families("deepseek-v3", "gpt-oss", "qwen3-next")
def test_bfloat16_stays_close(name, tmp_path):
    """The median, as rounding may give a token another expert."""
    target = specjax.load(save_model(tmp_path, **FAMILIES[name]), dtype="bfloat16").target
    done = target.read(np.array(PROMPT + REFERENCE[f"{name}/ids"][:-1].tolist()))
    assert done.streams[-1].dtype == "bfloat16"
    assert np.median(abs(target.logits(done.streams[-1])[::4] - REFERENCE[f"{name}/logits"])) < 0.1


@pytest.mark.slow
def test_training_reads_the_same_features_from_experts(tmp_path):
    target, tokens = specjax.load(save_model(tmp_path, **FAMILIES["glm4-moe"]), dtype="float32").target, np.arange(32)
    rows = Rows(*[tokens[None]] * len(Rows._fields))
    np.testing.assert_allclose(read(target, rows, [1]).final[0], features_of(target, tokens), atol=1e-4)


def test_a_checkpoint_without_its_mtp_layer_still_loads(tmp_path):
    config = CONFIGS["glm4-moe"]
    tensors = draw(model_shapes(config))
    folder = save(tmp_path, config, {name: tensor for name, tensor in tensors.items() if "layers.2." not in name})
    assert specjax.load(folder).drafter.name == "NONE"
    with pytest.raises(ConfigError, match="has no MTP layer"):
        specjax.load(folder, speculative_algorithm="NEXTN")
    del tensors["model.layers.2.mlp.experts.7.up_proj.weight"]
    with pytest.raises(ConfigError, match=r"layers\.2\.mlp\.experts\.7\.up_proj\.weight is missing"):
        specjax.load(save(tmp_path, config, tensors), speculative_algorithm="NEXTN")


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
