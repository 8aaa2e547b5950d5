"""DFlash2, Domino and JetSpec: their trees, and what `test_conformance.py` does not cover of their layouts."""

import functools
import heapq

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import log_softmax, softmax
from scipy.stats import chisquare

import specjax
from kernels_pallas.backend import JAX_SUITS_GPU
from specjax import ConfigError, Shape
from specjax.bench.shapes import TARGETS, random_target
from specjax.drafters.detect import load_drafter
from specjax.step.state import Pair
from specjax.weights.source import RandomWeights
from tests.support import direct
from tests.support.checkpoints import BASE, HIDDEN, VOCAB, draw, model_shapes, save
from tests.support.conformance import EOS, QWEN, draft_path, expected, load_draft, outputs_of, prompts_of
from tests.support.draft_variants import MASK, PROMPTS, QWEN3, RANK, SLIDING, STEPS, TARGET, block, speculators
from tests.support.marks import exhaustive, slow
from tests.support.rounds import outputs_in, paths_of, prefilled, run_rounds

SAVED = {"DFLASH2": "dflash2-zlab", "DOMINO": "domino-specforge", "JETSPEC": "jetspec-haoailab"}
OPTIONS = {"max_new_tokens": 96, "stop_token_ids": [EOS], "chunk_size": 16}
KEPT, LAGS, GROUP, GRU = 5, 3, 8, 10

CONVOLUTIONS = {
    f"layers.{layer}.{branch}_conv.{name}": shape
    for layer in (0, 1)
    for branch in ("attention", "mlp")
    for name, shape in [
        ("base_kernel", (2, LAGS, HIDDEN)),
        ("kernel_projection.weight", (2 * LAGS * HIDDEN // GROUP, HIDDEN)),
    ]
}
SELECTOR = {f"candidate_selector.{side}_codebook": (VOCAB, RANK) for side in ("predecessor", "successor")}
SELECTOR["candidate_selector.hidden_projection.weight"] = (RANK, HIDDEN)
DOMINO = {
    "logit_head.prefix_gru.weight_ih_l0": (3 * GRU, HIDDEN),
    "logit_head.prefix_gru.weight_hh_l0": (3 * GRU, GRU),
    "logit_head.embed_proj.0.weight": (RANK, HIDDEN + GRU),
    "logit_head.embed_proj.2.weight": (VOCAB, RANK),
}
DOMINO_OPTIONS = {"projector_type": "domino", "gru_hidden_dim": GRU, "emb_dim": RANK, "pure_draft_prefix_len": 2}
DOMINO_OPTIONS |= {"mask_token_id": MASK, "target_layer_ids": [0, 2]}
# method: config, tensor shapes, options for `direct.block_hidden`, and a position's logits.
VARIANTS = {
    "DFLASH2": (
        speculators("dflash2", QWEN3 | SLIDING, aux_hidden_state_layer_ids=[1, 3], block_size=STEPS,
                    sample_from_anchor=True, mask_token_id=MASK, conv_kernel_size=LAGS, conv_group_size=GROUP,
                    selector_rank=RANK, selector_top_k=KEPT),
        block() | CONVOLUTIONS | SELECTOR,
        {"slots": STEPS, "windows": (5, None)},
        functools.partial(direct.selector_logits, kept=KEPT),
    ),
    "DOMINO": (
        BASE | {"model_type": "qwen3", "architectures": ["DFlashDraftModel"], "block_size": STEPS + 1,
                "dflash_config": DOMINO_OPTIONS},
        block() | DOMINO,
        {"slots": STEPS + 1},
        functools.partial(direct.domino_logits, uncorrected=2),
    ),
}  # fmt: skip


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    tensors = draw(model_shapes(TARGET))
    return save(tmp_path_factory.mktemp("target"), TARGET, tensors), direct.Direct(TARGET, tensors)


def load(method, target, folder, changes=None, **settings):
    config, shapes, *_ = VARIANTS[method]
    folder = save(folder, config | (changes or {}), draw(shapes, seed=1))
    return specjax.load(target[0], speculative_draft_model_path=folder, dtype="float32", **settings)


def direct_logits(method, target, text):
    """From a path below the text's last token to the logits after it."""
    config, shapes, options, logits = VARIANTS[method]
    draft = (direct.Convolved if method == "DFLASH2" else direct.Direct)(config, draw(shapes, seed=1))
    draft.borrow(target[1])
    streams = target[1].streams(text[:-1])
    hidden = direct.block_hidden(draft, text, [streams[1], streams[3]], drafts=STEPS, mask=MASK, **options)
    return lambda path: logits(draft, hidden[len(path)], (text[-1], *path))


def best_paths(logits_after, shape):
    """The likeliest paths and their scores, in order, by best-first search."""
    heap = [(0.0, ())]
    best = {}
    while len(best) < shape.nodes:
        cost, path = heapq.heappop(heap)
        best[path] = -cost
        if len(path) < shape.steps:
            logprobs = log_softmax(logits_after(path))
            for token in np.argsort(-logprobs)[: shape.topk]:
                heapq.heappush(heap, (cost - logprobs[token], (*path, int(token))))
    return best


def check_best(tree, logits_after, shape):
    best = best_paths(logits_after, shape)
    assert paths_of(tree.tokens[1:], tree.parents[1:]) == set(best) - {()}
    np.testing.assert_allclose(tree.scores, list(best.values()), atol=5e-4)


def check_trees(pair, method, target):
    shape = Shape(STEPS, 3, 20)
    state, batch = prefilled(pair, PROMPTS, chunk_size=8, page_size=4, max_new_tokens=16)
    state, trees = specjax.draft(pair, state, batch, shape)
    for row, (prompt, output) in enumerate(zip(PROMPTS, outputs_in(state, PROMPTS), strict=True)):
        tree = jax.tree.map(lambda x, row=row: np.asarray(x)[row], trees)
        check_best(tree, direct_logits(method, target, prompt + output), shape)


@pytest.mark.parametrize("method", VARIANTS)
def test_a_tree_is_the_best_first_search(method, target, tmp_path):
    pair = load(method, target, tmp_path, speculative_algorithm="DFLASH")  # as SGLang's launch lines say
    assert pair.drafter.name == method
    check_trees(pair, method, target)


@pytest.mark.parametrize("method", [slow("DFLASH2"), exhaustive("DOMINO")])
def test_a_split_drafter_grows_the_same_tree(method, target, tmp_path):
    with jax.set_mesh(specjax.make_mesh(tp=2)):
        check_trees(load(method, target, tmp_path), method, target)


@pytest.mark.slow
def test_dflash2_draws_its_drafts_from_the_logits_that_rejection_sampling_gets(target, tmp_path):
    pair = load("DFLASH2", target, tmp_path)
    draws = 400
    prompts = [PROMPTS[0]] * draws
    state, batch = prefilled(pair, prompts, chunk_size=4, page_size=4, max_new_tokens=8, sampling_seed=range(draws))
    text = prompts[0] + outputs_in(state, prompts)[0]
    batch = batch._replace(sampling=batch.sampling._replace(temperature=np.full(draws, 2, np.float32)))
    chains = jax.device_get(specjax.draft(pair, state, batch, Shape.chain(2), rejection=True)[1])
    logits_after = direct_logits("DFLASH2", target, text)
    for tokens, logits in zip(chains.tokens, chains.logits, strict=True):
        np.testing.assert_allclose(logits, [logits_after(()), logits_after((tokens[1],))], atol=1e-3)
    chances = softmax(logits_after(()) / 2)
    counts = np.bincount(chains.tokens[:, 1], minlength=VOCAB)
    assert chisquare(counts[chances > 0], draws * chances[chances > 0]).pvalue > 1e-3


@pytest.mark.parametrize("method", [slow("DFLASH2"), exhaustive("DOMINO")])
def test_a_tree_saves_passes(method):
    name = SAVED[method]
    chain_passes = sum(len(case["rounds"]) for case in expected(draft_path(name))["cases"])
    outputs, rounds, _ = run_rounds(load_draft(name), prompts_of(draft_path(name)), Shape(7, 8, 32), **OPTIONS)
    assert outputs == outputs_of(QWEN)
    assert chain_passes / sum(map(len, rounds)) >= 1.25


@pytest.mark.parametrize("nodes", [exhaustive(32), exhaustive(256)])
def test_jetspecs_tree_is_the_best_of_its_authors_logits(nodes):
    """Their own trees give a node all its children at once, so ours need no more passes."""
    folder = draft_path(SAVED["JETSPEC"])
    pair = load_draft(SAVED["JETSPEC"])
    shape = pair.drafter.pin(None, 7, nodes)
    outputs, rounds, _ = run_rounds(pair, prompts_of(folder), shape, **OPTIONS)
    assert outputs == outputs_of(QWEN)
    logits = load_file(f"{folder}/first_round.safetensors")["draft_logits"].astype(float)
    check_best(rounds[0][0][0], lambda path: logits[len(path)], Shape(15, 7, nodes))
    assert sum(map(len, rounds)) <= expected(folder)["tree_passes"][str(nodes)]


@pytest.mark.exhaustive
def test_an_engine_serves_a_tree_of_256_nodes():
    folder = draft_path(SAVED["JETSPEC"])
    case = expected(folder)["cases"][0]
    shape = {"speculative_eagle_topk": 7, "speculative_num_draft_tokens": 256}
    with specjax.Engine(QWEN, speculative_draft_model_path=folder, max_running_requests=1, **shape) as engine:
        reply = engine.generate(case["prompt_ids"], {"temperature": 0, "max_new_tokens": 96})
    assert reply["output_ids"] == case["output_ids"]
    assert reply["meta_info"]["spec_verify_ct"] < len(case["rounds"])


@pytest.mark.parametrize(
    "method, changes, message",
    [
        ("DFLASH2", {"conv_group_size": 5}, "conv_group_size 5 does not divide"),
        ("DFLASH2", {"selector_top_k": VOCAB + 1}, "selector_top_k"),
        ("DFLASH2", {"draft_vocab_size": 40}, "draft_vocab_size"),
        ("DFLASH2", {"final_logit_softcapping": 20.0}, "final_logit_softcapping"),
        ("DFLASH2", {"markov_rank": RANK}, "markov_rank"),
        ("DOMINO", {"dflash_config": DOMINO_OPTIONS | {"conditional_head": "transformer"}}, "conditional_head"),
        ("DOMINO", {"dflash_config": DOMINO_OPTIONS | {"pure_draft_prefix_len": -1}}, "pure_draft_prefix_len"),
        ("DOMINO", {"dflash_config": DOMINO_OPTIONS | {"selector_rank": 4}}, "selector_rank"),
    ],
)
def test_what_is_not_built_is_refused(method, changes, message, target, tmp_path):
    with pytest.raises(ConfigError, match=message):
        load(method, target, tmp_path, changes)


def test_a_node_has_no_more_children_than_the_selector_keeps(target, tmp_path):
    drafter = load("DFLASH2", target, tmp_path).drafter
    assert drafter.shapes()[0].topk == KEPT
    with pytest.raises(ConfigError, match="the selector keeps 5"):
        drafter.pin(None, KEPT + 1, None)


@pytest.mark.parametrize(
    "method, backend",
    [slow("DFLASH2", "tpu"), slow("JETSPEC", "tpu"), exhaustive("DFLASH2", "gpu"), exhaustive("JETSPEC", "gpu"),
     exhaustive("DOMINO", "gpu"), exhaustive("DOMINO", "tpu")],
)  # fmt: skip
def test_a_round_lowers_at_a_published_size(method, backend, monkeypatch):
    if backend == "gpu" and not JAX_SUITS_GPU:
        pytest.skip("the GPU kernels need a newer JAX")
    sizes = TARGETS["qwen3-8b"] | {"num_hidden_layers": 8}
    monkeypatch.setitem(TARGETS, "cut", sizes)
    config = expected(draft_path(SAVED[method]), "config.json") | sizes | {"num_hidden_layers": 2}
    published = {"block_size": 16, "selector_rank": 256, "gru_hidden_dim": 1024, "emb_dim": 256}
    config["dflash_config"] = {key: published.get(key, value) for key, value in config["dflash_config"].items()}

    def build():
        target = random_target("cut", "bfloat16", backend)
        pair = Pair(target, load_drafter(config, RandomWeights("draft", "bfloat16", backend), target))
        return pair, *specjax.start(pair, [[1] * 64] * 2, max_new_tokens=4000, page_size=64)

    pair, state, batch, _ = jax.eval_shape(build)
    shape = pair.drafter.pin(None, 7, 256 if method == "JETSPEC" else 32)
    platform, call = {"gpu": ("cuda", "mosaic_gpu"), "tpu": ("tpu", "tpu_custom_call")}[backend]
    assert call in specjax.decode_step.trace(pair, state, batch, shape).lower(lowering_platforms=(platform,)).as_text()
