"""Layouts and options that no conformance file covers, against `direct`. Hazards 28, 29 and 30."""

import heapq
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

import specjax
from specjax import ConfigError, Shape
from specjax.drafters.exports import as_trained, stamped
from specjax.drafters.tree import PLAIN
from tests.support import direct
from tests.support.checkpoints import BASE, HIDDEN, draw, model_shapes, save, save_model
from tests.support.conformance import LLAMA, QWEN, draft_path
from tests.support.draft_variants import (
    BLOCKS,
    D2T,
    EAGLES,
    MASK,
    ONE_LAYER,
    PROMPTS,
    STEPS,
    TARGET,
    VECTOR,
    check_chain,
)
from tests.support.marks import exhaustive
from tests.support.paths import DATA
from tests.support.rounds import outputs_in, paths_of, prefilled, run_rounds

TOKEN_MAP, MAPPED = DATA / "token_map.pt", list(range(1, 96, 2))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    tensors = draw(model_shapes(TARGET))
    return save(tmp_path_factory.mktemp("target"), TARGET, tensors), direct.Direct(TARGET, tensors)


def build(target, folder, config, shapes, **settings):
    tensors = draw(shapes, seed=1) | ({"d2t": D2T} if config.get("draft_vocab_size") else {})
    folder = save(folder, config, tensors)
    pair = specjax.load(target[0], speculative_draft_model_path=folder, dtype="float32", **settings)
    draft = direct.Direct(config, tensors)
    return pair, draft, draft.borrow(target[1], MAPPED if "speculative_token_map" in settings else None)


def propose(pair, shape=Shape.chain(STEPS), plain_rounds=0):  # noqa: B008
    """Each prompt's text so far, and its tree."""
    state, batch = prefilled(pair, PROMPTS, chunk_size=8, page_size=4, max_new_tokens=16)
    for _ in range(plain_rounds):
        state, _ = specjax.decode_step(pair, state, batch, PLAIN)
    state, tree = specjax.draft(pair, state, batch, shape)
    texts = [prompt + output for prompt, output in zip(PROMPTS, outputs_in(state, PROMPTS), strict=True)]
    return [(text, specjax.Tree(*(x if x is None else np.asarray(x)[i] for x in tree))) for i, text in enumerate(texts)]


def taps_of(target, text, taps):
    streams = target[1].streams(text[:-1])
    return [streams[tap] for tap in taps]


@pytest.mark.slow
@pytest.mark.parametrize("name", EAGLES)
def test_eagle_variant(name, target, tmp_path):
    config, shapes, taps, options = EAGLES[name]
    settings = {"speculative_token_map": TOKEN_MAP} if "token-map" in name else {}
    pair, draft, ids = build(target, tmp_path, config, shapes, **settings)
    assert pair.drafter.name == {"p-eagle": "PEAGLE", "eagle-qwen2-token-map": "EAGLE"}.get(name, "EAGLE3")
    # Plain rounds must keep the drafter current.
    for text, tree in propose(pair, plain_rounds=3 * (name == "speculators-every-norm")):
        check_chain(tree, ids, direct.eagle(draft, ids, text, STEPS, taps_of(target, text, taps), **options))


@pytest.mark.slow
@pytest.mark.parametrize("mask", [exhaustive(None), MASK], ids=["standalone-token-map", "pard"])
def test_a_language_model_catches_up_after_plain_rounds(mask, target, tmp_path):
    config = BASE | {"model_type": "qwen3", "pard_token": mask}
    settings = {} if mask else {"speculative_token_map": TOKEN_MAP}
    pair, draft, ids = build(target, tmp_path, config, model_shapes(config), **settings)
    assert pair.drafter.name == ("PARD" if mask else "STANDALONE")
    for plain_rounds in (0, 12):
        for text, tree in propose(pair, plain_rounds=plain_rounds):
            check_chain(tree, ids, direct.standalone(draft, ids, text, STEPS, mask))


@pytest.mark.parametrize("name", BLOCKS)
def test_block_variant(name, target, tmp_path):
    config, shapes, taps, options = BLOCKS[name]
    settings, temperatures = {"speculative_dflash_block_size": STEPS + 1} if "zlab" in name else {}, np.ones(STEPS)
    if "calibrated" in name:
        temperatures = np.array([0.5, 1, 2, 3])
        (tmp_path / "sts.json").write_text(json.dumps({"temperatures": temperatures.tolist()}))
        settings["speculative_dspark_confidence_sts_path"] = tmp_path / "sts.json"
    pair, draft, ids = build(target, tmp_path, config, shapes, **settings)
    for text, tree in propose(pair):
        previous, memory, rows = text[-1], 0, []
        for hidden in direct.block_hidden(draft, text, taps_of(target, text, taps), drafts=STEPS, mask=MASK, **options):
            logits, odds, memory = direct.block_step(draft, hidden, previous, memory)
            previous = logits.argmax()
            rows.append((logits, odds))
        check_chain(tree, ids, [logits for logits, _ in rows])
        if "confidence_head.proj.weight" in shapes:
            confidences = direct.sigmoid(np.array([odds for _, odds in rows]) / temperatures)
            np.testing.assert_allclose(np.exp(np.diff(tree.scores)), confidences, atol=1e-4)


@pytest.mark.parametrize("name", ["zlab-last-tap-window", "rnn-calibrated"])
def test_a_block_tree_is_the_best_first_search(name, target, tmp_path):
    config, shapes, taps, options = BLOCKS[name]
    pair, draft, _ = build(target, tmp_path, config, shapes, speculative_dspark_block_size=STEPS)
    for text, tree in propose(pair, Shape(STEPS, 3, 20)):
        hidden = direct.block_hidden(draft, text, taps_of(target, text, taps), drafts=STEPS, mask=MASK, **options)
        heap, best = [(0.0, (), 0)], {}
        while len(best) < 20:
            cost, path, memory = heapq.heappop(heap)
            best[path] = -cost
            if len(path) < STEPS:
                logits, _, memory = direct.block_step(draft, hidden[len(path)], (text[-1], *path)[-1], memory)
                for token in np.argsort(-logits)[:3]:
                    heapq.heappush(heap, (cost - log_softmax(logits)[token], (*path, int(token)), memory))
        assert paths_of(tree.tokens[1:], tree.parents[1:]) == set(best) - {()}
        np.testing.assert_allclose(tree.scores, list(best.values()), atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("target_vocab, draft_vocab", [(256, 272), exhaustive(272, 256)])
def test_hazard_28_padded_vocabularies(target_vocab, draft_vocab, tmp_path):
    tensors = draw(model_shapes(ONE_LAYER | {"vocab_size": 272}))

    def cut(vocab):
        return {name: tensor[:vocab] if len(tensor) == 272 else tensor for name, tensor in tensors.items()}

    paths = [save(tmp_path / str(v), ONE_LAYER | {"vocab_size": v}, cut(v)) for v in (target_vocab, draft_vocab)]
    pair = specjax.load(paths[0], speculative_draft_model_path=paths[1], dtype="float32")
    options = {"max_new_tokens": 100, "temperature": 1.0, "sampling_seed": [1, 2]}
    outputs, rounds, _ = run_rounds(pair, PROMPTS, Shape.chain(2), **options)
    assert outputs == run_rounds(pair, PROMPTS, PLAIN, **options)[0]
    assert (np.max(outputs) >= 256) == (target_vocab == 272)
    assert max(tree.tokens[1:].max() for tree, _ in rounds[0]) < 256
    assert np.mean([done.accepted for _, done in rounds[0]]) > 1


def test_hazard_28_swapped_ids_are_refused(tmp_path):
    folder = Path(shutil.copytree(QWEN, tmp_path / "draft"))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ConfigError, match=r"another tokenizer.* is 'b' there and 'a' here"):
        specjax.load(LLAMA, speculative_draft_model_path=folder)


SPECFORGE, ZLAB, GATED = EAGLES["specforge-shared-head-reduced"], BLOCKS["zlab-last-tap-window"], BLOCKS["gated-causal"]


@pytest.mark.parametrize(
    "variant, config, shapes, settings, message",
    [
        (SPECFORGE, {}, {"midlayer.hidden_norm.weight": None}, {}, "midlayer.hidden_norm.weight is missing"),
        (SPECFORGE, {}, {"gate.weight": VECTOR}, {}, "unexpected tensor gate.weight"),
        (SPECFORGE, {"vocab_size": 50}, {}, {}, "another target: its vocab_size is 50"),
        (SPECFORGE, {"target_hidden_size": 64}, {}, {}, "target_hidden_size is 64"),
        (SPECFORGE, {}, {"fc.weight": (HIDDEN, 64)}, {}, "fc.weight reads 64 values"),
        (SPECFORGE, {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}}, {}, {}, "taps layers"),
        (SPECFORGE, {"eagle_config": {"use_mtp_layernorm": True}}, {}, {}, "use_mtp_layernorm"),
        (SPECFORGE, {}, {}, {"speculative_algorithm": "dflash"}, "is DFLASH, but .* is a EAGLE3 draft"),
        (SPECFORGE, {}, {}, {"speculative_token_map": TOKEN_MAP}, "its own reduced vocabulary"),
        (SPECFORGE, {}, {}, {"speculative_dspark_block_size": 3}, "applies to block drafters"),
        (ZLAB, {"dflash_config": {"conv_kernel_size": 3}}, {}, {}, "conv_kernel_size"),
        (ZLAB, {}, {}, {"speculative_token_map": TOKEN_MAP}, "speculative_token_map does not apply to DFLASH"),
        (ZLAB, {"dflash_config": {"projector_type": "causal_v5"}}, {}, {}, "projector_type = 'causal_v5'"),
        (ZLAB, {"dflash_config": {"causal_head": True, "target_hidden_size": 64}}, {}, {}, "target_hidden_size = 64"),
        (ZLAB, {"output_multiplier": 0.2}, {}, {}, "output_multiplier = 0.2"),
        (ZLAB, {"dflash_config": {"attention_mode": "mla"}}, {}, {}, "attention_mode = 'mla'"),
        (ZLAB, {"dflash_config": {"is_neox_style": False}}, {}, {}, "is_neox_style = False"),
        (GATED, {"use_gemma_norm": True}, {}, {}, "use_gemma_norm = True"),
        (SPECFORGE, {"logit_scale": 0.5}, {}, {}, "logit_scale = 0.5"),
        (ZLAB, {"num_target_layers": 36}, {}, {}, "num_target_layers is 36"),
        (ZLAB, {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}, {}, {}, "for gemma4_text layers"),
        (ZLAB, {"dspark_block_size": 5}, {}, {}, "dspark_block_size"),
        (ZLAB, {}, {}, {"speculative_dspark_confidence_sts_path": "sts.json"}, "needs a confidence head"),
        (GATED, {"final_logit_softcapping": 30.0}, {}, {}, "final_logit_softcapping = 30.0"),
        (ZLAB, {"final_logit_softcapping": "30"}, {}, {}, "final_logit_softcapping must be a positive number"),
        (GATED, {"markov_head_type": "lstm"}, {}, {}, "markov_head_type 'lstm'"),
        (GATED, {"mask_token_id": 500}, {}, {}, "mask_token_id"),
        (GATED, {"target_layer_ids": [0, 3]}, {}, {}, "last layer"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(variant, config, shapes, settings, message, target, tmp_path):
    shapes = {name: shape for name, shape in (variant[1] | shapes).items() if shape}
    with pytest.raises(ConfigError, match=message):
        build(target, tmp_path, variant[0] | config, shapes, **settings)


@pytest.mark.parametrize(
    "changes, first_released, today",
    [
        ({"architectures": ["DSparkDraftModel"], "target_layer_ids": [0, 2]}, False, True),
        ({"sample_from_anchor": False}, True, False),
        ({}, True, True),
    ],
)
def test_an_export_drafts_from_the_slot_that_it_was_trained_for(changes, first_released, today, target, tmp_path):
    def layout(name, config):
        (tmp_path / name).mkdir()
        return build(target, tmp_path / name, config, GATED[1])[0].drafter.layout

    config = GATED[0] | changes
    temperatures = [2.0] * (STEPS if first_released else STEPS - 1)
    old = config | {"specjax_format_version": 1, "confidence_temperatures": temperatures, "logit_scale": 0.5}
    old["final_logit_softcapping"] = 30.0  # which that release ignored too
    assert layout("old", old).from_root == layout("again", stamped(as_trained(old))).from_root == first_released
    assert layout("new", stamped(config)).from_root == layout("published", config).from_root == today


def test_z_labs_block_takes_gemmas_scale_with_its_embedding_and_caps_its_logits(tmp_path):
    """It must equal the same draft with a scaled table of its own."""
    config = BASE | {"model_type": "gemma3_text", "num_hidden_layers": 4}
    tensors = draw(model_shapes(config))
    gemma = save(tmp_path / "gemma", config, tensors)
    table = next(tensor for name, tensor in tensors.items() if name.endswith("embed_tokens.weight"))

    def drafting(name, options, more):
        folder = save(tmp_path / name, ZLAB[0] | options, draw(ZLAB[1], seed=1) | more)
        return specjax.load(gemma, speculative_draft_model_path=folder, dtype="float32")

    borrowing = drafting("borrowing", {}, {})
    scaled = drafting("scaled", {}, {"embed_tokens.weight": table * np.float32(HIDDEN**0.5)})
    capped = drafting("capped", {"final_logit_softcapping": 2}, {})
    for (_, tree), (_, same), (_, low) in zip(*map(propose, (borrowing, scaled, capped)), strict=True):
        np.testing.assert_allclose(tree.logits, same.logits, atol=1e-4)
        np.testing.assert_allclose(low.logits, 2 * np.tanh(tree.logits / 2), atol=1e-4)


def test_a_mask_embedding_beside_the_weights_is_refused(target, tmp_path):
    (tmp_path / "mask_embedding.pt").touch()
    with pytest.raises(ConfigError, match=r"mask_embedding\.pt beside the weights"):
        build(target, tmp_path, *ZLAB[:2])


def test_random_weights_never_run_another_method():
    def name(draft, **settings):
        return specjax.load(
            LLAMA, speculative_draft_model_path=draft_path(draft), load_format="dummy", **settings
        ).drafter.name

    assert name("eagle3-safeailab") == "EAGLE3"
    assert name("eagle-safeailab", speculative_algorithm="EAGLE") == "EAGLE"
    with pytest.raises(ConfigError, match="set speculative_algorithm"):
        name("eagle-safeailab")


def test_eagle3_drafts_as_deep_as_it_was_trained(target, tmp_path):
    pair, *_ = build(target, tmp_path, SPECFORGE[0] | {"ttt_length": 7}, SPECFORGE[1])
    assert pair.drafter.shapes()[0] == Shape(7, 4, 24)


def test_a_published_draft_is_refused_for_a_target_of_another_shape(tmp_path):
    with pytest.raises(ConfigError, match="made for another target"):
        specjax.load(save_model(tmp_path), speculative_draft_model_path=draft_path("eagle3-safeailab"))
