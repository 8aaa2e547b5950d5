"""The families whose layers are not Llama's, under speculation."""

import functools

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from specjax import ConfigError, Engine, Shape, Tree
from specjax.layers.kv_cache import PagedKV
from specjax.layers.moe import RoutedExperts
from specjax.step.state import Chunk
from specjax.training.features import read
from specjax.training.rows import Rows
from tests.support import direct
from tests.support.checkpoints import (
    BASE,
    FAMILIES,
    HIDDEN,
    LATENT,
    PROMPT,
    VOCAB,
    draw,
    model_shapes,
    save,
    save_model,
    with_latent_attention,
)  # fmt: skip
from tests.support.conformance import LLAMA, QWEN
from tests.support.draft_variants import MASK, QWEN3, RANK, block, eagle3, speculators
from tests.support.families import (
    CONFIGS,
    GREEDY,
    REFERENCE,
    TREE,
    direct_model,
    features_of,
    with_a_fitted_head,
    with_tokenizer,
)
from tests.support.marks import each_family, exhaustive
from tests.support.rounds import prefilled, run_rounds

NAMES = ["qwen3-moe", "glm4-moe", "deepseek-v3", "gpt-oss", "qwen3-next", "qwen3.5", "qwen3.5-moe"]
WITH_MTP = [name for name in NAMES if name not in ("qwen3-moe", "gpt-oss")]
NAMES += ["smollm3", "gemma3-text", "mixtral", "phi3"]
NAMES += ["kimi-k2.5", "glm4-moe-lite", "minimax-m2", "ministral3", "mistral4"]
NAMES += ["gemma4-shared", "gemma4-moe", "gemma4-unified"]
NAMES += ["deepseek-v3.2", "glm-5.2", "nemotron-3", "nemotron-h"]
WITH_MTP += ["glm4-moe-lite", "deepseek-v3.2", "glm-5.2", "nemotron-3"]
families = functools.partial(each_family, among=NAMES)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [exhaustive(Shape.chain(0)), exhaustive(Shape.chain(3)), Shape(3, 2, 8)], ids=str)
@families("gemma4-shared", "qwen3.5", "smollm3", "gemma3-text", "mixtral", "phi3")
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
@pytest.mark.parametrize(
    "name, page_size",
    [
        ("deepseek-v3", 4),
        ("qwen3.5", 4),
        exhaustive("qwen3-next", 1),
        exhaustive("qwen3.5-moe", 4),
        exhaustive("nemotron-3", 4),
    ],
)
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
    assert next(kv.data for kv in state.cache.states if isinstance(kv, PagedKV)).shape[1::3] == (
        (1, 28) if name == "deepseek-v3" else (2, 32)
    )
    for ours, theirs in zip(jax.tree.leaves(state.cache), jax.tree.leaves(fresh.cache), strict=True):
        assert abs(theirs).max() > 0.1
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name, mask", [("qwen3.5", None), exhaustive("qwen3-next", 5)], ids=["standalone", "pard"])
def test_a_recurrent_draft_reads_each_token_once(name, mask, tmp_path):
    """The engine drafts twice from one root when a batch stops processing logits, as it drops its held trees."""
    folder = save_model(tmp_path, pard_token=mask, **FAMILIES[name])
    pair, shape = specjax.load(folder, speculative_draft_model_path=folder, dtype="float32"), Shape.chain(3)
    state, batch = prefilled(pair, [PROMPT, PROMPT[::-1]], max_new_tokens=40, chunk_size=16, page_size=8)

    def checked(state, batch):
        state, tree = specjax.draft(pair, state, batch, shape)
        for history, root, tokens, logits in zip(state.history, state.lengths, tree.tokens, tree.logits, strict=True):
            text = np.array(history)
            text[root + 1 : root + 3] = mask or tokens[1:3]
            wanted = pair.target.logits(pair.target.read(text).streams[-1])
            np.testing.assert_allclose(logits, np.asarray(wanted)[root : root + 3], atol=2e-4)
        return state, tree

    for plain_rounds in (2, 1, 3, 14):  # from the middle of a page, its end and its start
        state, tree = checked(checked(state, batch)[0], batch)
        for _ in range(plain_rounds):
            roots = tree.tokens.at[:, 0].set(state.history[np.arange(2), state.lengths])
            state, _ = specjax.verify(pair, state, batch, tree._replace(tokens=roots, size=tree.size // 4))

    # The second request is now one that finds the first's five full pages cached, of which the draft has read three.
    batch = batch._replace(page_table=batch.page_table.at[1, :5].set(batch.page_table[0, :5]))
    state = state._replace(history=state.history.at[1].set(state.history[0]))
    rest = (np.tile(PROMPT[:16], (2, 1)), np.array([0, 40]), np.array([0, 3]), np.array([False, True]))
    state, _ = specjax.prefill(pair, state, Chunk(batch, *rest))
    assert state.lengths.tolist() == [41, 43]
    checked(state, batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, method, mesh",
    [
        ("qwen3.5", "NEXTN", {}),
        exhaustive("nemotron-3", "STANDALONE", {}),
        exhaustive("qwen3.5", "NGRAM", {"tp_size": 2, "dp_size": 2}),
    ],
)
def test_a_second_turn_reads_again_at_most_64_tokens_of_the_first(name, method, mesh, tmp_path):
    """Whether it repeats the reply or spells it anew, it gives the logprobs and the drafts of a cold start."""
    folder = with_tokenizer(save_model(tmp_path, **FAMILIES[name]))
    options = {"speculative_algorithm": method, "speculative_num_steps": 3, "speculative_eagle_topk": 1, **mesh}
    if method == "NEXTN":
        with_a_fitted_head(name, folder)
    elif method == "STANDALONE":
        options["speculative_draft_model_path"] = folder
    sizes = {"max_running_requests": 1, "chunked_prefill_size": 32, "max_total_tokens": 8 * 1024}
    prompt = np.random.default_rng(0).integers(VOCAB, size=110).tolist()
    with Engine(folder, dtype="float32", **sizes, **options) as engine:
        reply = engine.generate(prompt, GREEDY | {"max_new_tokens": 70})["output_ids"]
        for turn, cached in ((prompt + reply + PROMPT, 179), (prompt[:-5] + PROMPT, 78)):
            params = GREEDY | {"return_logprob": True}
            hit = engine.generate(turn, params)
            cold = engine.generate(turn, params | {"cache_salt": f"another {cached}"})
            assert hit["output_ids"] == cold["output_ids"]
            hit, cold = hit["meta_info"], cold["meta_info"]
            assert (hit["cached_tokens"], cold["cached_tokens"]) == (cached, 0)
            assert hit["spec_correct_drafts_histogram"] == cold["spec_correct_drafts_histogram"]
            assert method == "NGRAM" or hit["spec_num_correct_drafts"] > 0
            logprobs = ([entry[0] for entry in meta["output_token_logprobs"]] for meta in (hit, cold))
            np.testing.assert_allclose(*logprobs, atol=1e-4)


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
        assert engine._worker.loop.ranks.schedulers[0].preemptions


@pytest.mark.slow
@families("qwen3.5", "glm-5.2", among=WITH_MTP)
def test_mtp_drafts_match_a_direct_computation(name, tmp_path):
    config = CONFIGS[name] | {"rope_scaling": None, "rms_norm_eps": 1e-6}  # as `direct` computes it
    tensors = draw(model_shapes(config))
    pair = specjax.load(save(tmp_path, config, tensors), speculative_algorithm="MTP", dtype="float32")
    [output], [rounds], _ = run_rounds(pair, [PROMPT], Shape.chain(3), max_new_tokens=6, chunk_size=16)
    model, known = direct_model(name, config, tensors), 1
    for tree, done in rounds:
        text = PROMPT + output[:known]
        np.testing.assert_allclose(
            tree.logits, direct.mtp(model, text, 3, features_of(pair.target, text[:-1])), atol=2e-4
        )
        known += int(done.counts)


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
    if name not in WITH_MTP:
        draft = {"speculative_draft_model_path": save_model(tmp_path, **FAMILIES[name])}
    else:
        with_a_fitted_head(name, tmp_path, also=[np.array(PROMPT + REFERENCE[f"{name}/ids"].tolist())] * 10)
        draft = {"speculative_algorithm": "EAGLE"}
    sizes = {"tp_size": 2, "cp_size" if name in ("gpt-oss", "deepseek-v3", "qwen3.5", "glm-5.2") else "dp_size": 2}
    sizes |= {
        "ep_size": 2 if {"num_experts_per_tok", "top_k_experts"} & set(CONFIGS[name]) else 1,
        "max_running_requests": 1,
        "chunked_prefill_size": 16,
        "page_size": 8,
    }
    with Engine(
        with_tokenizer(tmp_path), dtype="float32", disable_logit_features=True, **draft, **sizes, **TREE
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
        draft = {"speculative_draft_model_path": save_model(tmp_path, **FAMILIES[name])}
    else:
        with_a_fitted_head(name, tmp_path)
        draft = {"speculative_algorithm": "NEXTN"}
    wanted, tensors = REFERENCE[f"{name}/ids"].tolist(), load_file(tmp_path / "model.safetensors")
    poison = max(set(range(VOCAB)) - {*PROMPT, *wanted})
    # The head must not favour that token either: drafted, it would bring its NaN into a sound request's tree.
    tensors["model.embed_tokens.weight"][poison], tensors["lm_head.weight"][poison] = np.nan, 0
    save(with_tokenizer(tmp_path), CONFIGS[name], tensors)

    def run(**mesh):
        sizes = {"max_running_requests": 1, "chunked_prefill_size": 16, "page_size": 8} | TREE
        with Engine(tmp_path, dtype="float32", disable_logit_features=True, **draft, **sizes, **mesh) as engine:
            replies, failed = [engine.generate(PROMPT, GREEDY)], []
            engine.submit([engine.prepare([poison, *PROMPT * 9], GREEDY)], lambda _, part: failed.append(part))
            replies += [engine.generate(PROMPT, GREEDY), *engine.generate([PROMPT, PROMPT + wanted[:30]], GREEDY)]
            assert "NaN" in failed[0]["meta_info"]["finish_reason"]["message"]
            parts = jax.tree.leaves(engine.pair, is_leaf=lambda part: isinstance(part, RoutedExperts))
        shares = [len(x.gate_up[...].addressable_shards[0].data) for x in parts if isinstance(x, RoutedExperts)]
        return [(reply["output_ids"], reply["meta_info"]["spec_verify_ct"]) for reply in replies], shares

    results, shares = run(tp_size=2, dp_size=2, ep_size=4)
    alone, beside_nan, beside_prefill, longer = results
    assert alone == beside_nan == beside_prefill and alone[0] == wanted and alone[1] < 36
    assert longer[0][:10] == wanted[30:]
    count = CONFIGS[name].get("num_experts") or CONFIGS[name]["n_routed_experts"]
    assert shares == ([count // 4] * 2 + [count // 2] * 2 if name == "qwen3-moe" else [count // 4] * 2)
    assert not compared or run()[0] == results


def save_draft(method, name, folder):
    """A random draft that taps the streams entering layers 0 and 1. DeepSeek's EAGLE-3 has latent attention."""
    if method == "EAGLE3":
        config, shapes = BASE | {"model_type": "llama"}, eagle3(taps=2, head=None)
        if name == "deepseek-v3":
            config |= LATENT | {"model_type": "kimi_k2", "q_lora_rank": None, "rms_norm_eps": 1e-6}
            config |= {"architectures": ["Eagle3DeepseekV2ForCausalLM"], "first_k_dense_replace": None}  # as NVIDIA's
            shapes = with_latent_attention(shapes, "layers.0", None, 2 * HIDDEN)
        config |= {"num_hidden_layers": 1, "draft_vocab_size": VOCAB, "eagle_aux_hidden_state_layer_ids": [0, 1]}
    else:
        markov = {"markov_rank": RANK} if method == "DSPARK" else {}
        options = {"aux_hidden_state_layer_ids": [0, 1], "block_size": 4, "mask_token_id": MASK} | markov
        config, shapes = speculators(method.lower(), QWEN3, **options), block("vanilla" if markov else None)
    tensors = draw(shapes)
    return save(folder, config, tensors), direct.Direct(config, tensors)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, method",
    [exhaustive(name, method) for name in NAMES for method in ("EAGLE3", "DSPARK")]
    + [exhaustive(name, "DFLASH") for name in ("deepseek-v3", "qwen3-next")],
)
def test_drafts_from_their_features_match_a_direct_computation(name, method, tmp_path):
    """After a round in which two drafts were accepted."""
    target = save_model(tmp_path / "target", **FAMILIES[name])
    folder, draft = save_draft(method, name, tmp_path / "draft")
    pair, right = specjax.load(target, speculative_draft_model_path=folder, dtype="float32"), REFERENCE[f"{name}/ids"]
    state, batch = prefilled(pair, [PROMPT], max_new_tokens=8, chunk_size=32)
    chain = Tree.chain(right[:1], right[None, 1:3], np.zeros((1, 2), "f"))
    state, done = specjax.verify(pair, state, batch, chain)
    _, tree = specjax.draft(pair, state, batch, Shape.chain(3))
    assert pair.drafter.name == method and done.tokens[0].tolist() == right[1:4].tolist()

    text = PROMPT + right[:4].tolist()
    taps = list(map(np.float64, pair.target.read(np.array(text[:-1])).streams[:2]))
    tensors = {k.replace("language_model.", ""): x for k, x in draw(model_shapes(CONFIGS[name])).items()}
    ids = draft.borrow(direct_model(name, CONFIGS[name], tensors))
    if method == "EAGLE3":
        wanted = direct.eagle(draft, ids, text, 3, taps)
    else:
        rows = zip(direct.block_hidden(draft, text, taps, 4, 3, MASK), tree.tokens[0, :3].tolist(), strict=True)
        wanted = [direct.block_step(draft, hidden, previous, 0)[0] for hidden, previous in rows]
    np.testing.assert_allclose(tree.logits[0], wanted, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, method",
    [
        exhaustive(name, method)
        for name, methods in {
            "qwen3-next": ["NEXTN", "DSPARK", "NGRAM", "STANDALONE"],
            "deepseek-v3": ["NEXTN", "NGRAM"],
            "glm-5.2": ["NEXTN", "STANDALONE"],
            "nemotron-3": ["NEXTN", "DSPARK", "STANDALONE"],
            "gpt-oss": ["EAGLE3"],
        }.items()
        for method in methods
    ],
)
def test_the_engines_features_hold_for_them(name, method, tmp_path):
    """Chunked prefill, a prefix hit, preemption, a penalty and logprobs, under trees."""
    folder, draft = save_model(tmp_path, **FAMILIES[name]), {"speculative_algorithm": method} | TREE
    if method == "NEXTN":
        with_a_fitted_head(name, folder)
    elif method != "NGRAM":
        path = folder if method == "STANDALONE" else save_draft(method, name, tmp_path / "draft")[0]
        draft["speculative_draft_model_path"] = path
    text = PROMPT + REFERENCE[f"{name}/ids"].tolist()
    sizes = {"max_running_requests": 2, "chunked_prefill_size": 16, "page_size": 12, "max_total_tokens": 96}
    with Engine(with_tokenizer(folder), dtype="float32", **sizes, **draft) as engine:
        cold, hit = (engine.generate(text[:40], GREEDY | {"max_new_tokens": 21}) for _ in range(2))
        assert cold["output_ids"] == hit["output_ids"] == text[40:]
        assert (cold["meta_info"]["cached_tokens"], hit["meta_info"]["cached_tokens"]) == (0, 36)
        assert cold["meta_info"]["spec_verify_ct"] == hit["meta_info"]["spec_verify_ct"]

        options_on_logits = GREEDY | {"presence_penalty": 1.5, "return_logprob": True}
        processing, plain = engine.generate([PROMPT[::-1], PROMPT], [options_on_logits, GREEDY])
        assert plain["output_ids"] == text[21:] and engine.stats().preemptions
        output, target = processing["output_ids"], engine.pair.target
        logits = target.logits(target.read(np.array(PROMPT[::-1] + output[:-1])).streams[-1])[20:]
    seen = np.cumsum(np.eye(VOCAB)[output], 0) - np.eye(VOCAB)[output] > 0
    assert output == np.argmax(logits - 1.5 * seen, 1).tolist() != np.argmax(logits, 1).tolist()
    logprobs = [entry[0] for entry in processing["meta_info"]["output_token_logprobs"]]
    np.testing.assert_allclose(
        logprobs, jax.nn.log_softmax(logits - 1.5 * seen)[np.arange(40), np.array(output)], atol=1e-3
    )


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
        ({"speculative_algorithm": "NEXTN", "speculative_draft_model_path": LLAMA}, "is a STANDALONE draft"),
        ({"ep_size": 2}, "has no experts"),
    ],
)
def test_a_dense_model_refuses_what_it_lacks(settings, message):
    with pytest.raises(ConfigError, match=message):
        specjax.load(QWEN, **settings)
