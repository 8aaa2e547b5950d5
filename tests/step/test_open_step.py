"""What the steps return on request, a rule of the user's own, a traced `start`, and the public attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import ConfigError, RequestError, Shape, Tree
from specjax.sampling.own_rule import check_rule
from tests.sampling.test_distributions import CHAIN, TARGET, TREE, pair_of
from tests.support.conformance import LLAMA, QWEN, expected, prompts_of
from tests.support.marks import exhaustive, slow
from tests.support.rounds import outputs_in, paths_of, prefilled, run_rounds
from tests.support.rules import follow_the_argmax, take_the_last_node


@pytest.mark.parametrize("tp", [slow(1), exhaustive(2)])
def test_verify_returns_what_a_plain_pass_gives_each_nodes_text(tp):
    with jax.set_mesh(specjax.make_mesh(tp=tp) if tp > 1 else None):
        pair = specjax.load(QWEN, dtype="float32")
        case = expected(QWEN)["cases"][0]
        prompt = case["prompt_ids"]
        first, second, third = case["output_ids"][:3]
        state, batch, (chunk,) = specjax.start(pair, [prompt] * 2, max_new_tokens=8)
        state, done = specjax.prefill(pair, state, chunk, return_logprobs=True)
        np.testing.assert_allclose(done.logprobs[0], case["logprobs"][:1], atol=1e-4)

        tokens = [first, 7, second, third, 9]
        parents = [0, 0, 0, 2, 1]
        tree = Tree(jnp.array([tokens] * 2), jnp.array([parents] * 2), jnp.zeros((2, 5)), jnp.array([5, 2]))
        asked = {"return_logprobs": True, "return_logits": True, "taps": (2, -1)}
        _, done = specjax.verify(pair, state, batch, tree, budget=8, **asked)
        texts = [[first], [first, 7], [first, second], [first, second, third], [first, 7, 9]]
        padded = [prompt + text + [0] * (3 - len(text)) for text in texts]
        logits, features = map(np.asarray, specjax.forward(pair.target, padded, taps=(2, -1)))
    assert paths_of(tokens[1:], parents[1:]) == {tuple(text[1:]) for text in texts[1:]}
    ends = (range(5), [len(prompt) + len(text) - 1 for text in texts])
    exists = (np.arange(5) < np.array([[5], [2]]))[..., None]
    np.testing.assert_allclose(done.logits, exists * logits[ends], atol=2e-4)
    np.testing.assert_allclose(done.features, exists * features[ends], atol=2e-4)
    wanted = [[*case["logprobs"][1:4], 0, 0], [case["logprobs"][1], 0, 0, 0, 0]]
    np.testing.assert_allclose(done.logprobs, wanted, atol=1e-4)


def test_logprobs_are_at_the_temperature_and_before_the_filters():
    pair = pair_of()
    state, batch = prefilled(pair, [[0]] * 8, temperature=2.0, top_k=2, sampling_seed=range(8), max_new_tokens=8)
    roots = np.asarray(state.history)[:, 1:2]
    _, done = specjax.decode_step(pair, state, batch, CHAIN, return_logprobs=True)
    table = np.log(TARGET**0.5 / (TARGET**0.5).sum(1, keepdims=True))
    wanted = table[np.hstack([roots, done.tokens[:, :-1]]), done.tokens] * (np.arange(3) < done.counts[:, None])
    assert done.counts.max() > 1 and done.logits is None
    np.testing.assert_allclose(done.logprobs, wanted, atol=1e-5)


def test_a_rule_decides_the_path_and_a_node_that_does_not_exist_fails_its_request():
    def rule(tree, target_probs, draft_probs, key):
        return 3, 1

    pair = pair_of()
    state, batch = prefilled(pair, [[0]] * 2, max_new_tokens=8)
    # Node 4 holds the rule's token, and node 1 that of node 2. Neither is on the path.
    tokens = jnp.array([[0, 2, 2, 0, 1]] * 2)
    tree = Tree(tokens, jnp.array([[0, 0, 0, 2, 3]] * 2), jnp.zeros((2, 5)), jnp.array([5, 3]))
    state, done = specjax.verify(pair, state, batch, tree, accept=rule)
    assert outputs_in(state, [[0]] * 2) == [[0, 2, 0, 1], [0, -1]]
    assert done.path[0, :3].tolist() == [0, 2, 3] and state.live.tolist() == [True, False]
    for bad, message in ((lambda *_: 1.5, "must return two integers"), (lambda tree: 0, "cannot be traced")):
        with pytest.raises(ConfigError, match=message):
            check_rule(bad, vocab=3, rejection=False)
    check_rule(take_the_last_node, vocab=3, rejection=False)


@pytest.mark.exhaustive
def test_a_rule_that_is_ours_for_greedy_requests_gives_our_rounds_on_a_mesh():
    with jax.set_mesh(specjax.make_mesh(tp=2)):
        pair = specjax.load(QWEN, speculative_draft_model_path=LLAMA, dtype="float32")
        prompts = prompts_of(QWEN)[:2]
        state, batch = prefilled(pair, prompts, max_new_tokens=20)
        accepted = 0
        while state.live.any():
            state, done = specjax.decode_step(pair, state, batch, Shape(3, 2, 8), budget=12, accept=follow_the_argmax)
            accepted += int(done.accepted.sum())
    assert outputs_in(state, prompts) == [case["output_ids"][:20] for case in expected(QWEN)["cases"][:2]]
    assert accepted > 10


def test_a_traced_start_compiles_once_and_gives_a_seed_its_text():
    traces = []

    @jax.jit
    def rollout(pair, prompts, lengths, seeds, temperature):
        traces.append(1)
        options = {"max_new_tokens": 12, "context_length": 16, "chunk_size": 2}
        state, batch = prefilled(
            pair, prompts, prompt_lengths=lengths, sampling_seed=seeds, temperature=temperature, **options
        )
        return jax.lax.while_loop(lambda s: s.live.any(), lambda s: specjax.decode_step(pair, s, batch, TREE)[0], state)

    pair = pair_of()
    shapes = set()
    for prompts, seeds in (([[0, 1, 2], [1]], [5, -6]), ([[2], [0, 1]], [7, 8])):
        padded = np.array([prompt + [2] * (3 - len(prompt)) for prompt in prompts])
        lengths = np.array([len(prompt) for prompt in prompts])
        options = {"max_new_tokens": 12, "context_length": 16, "temperature": 1.5, "sampling_seed": seeds}
        wanted, _, state = run_rounds(pair, prompts, Shape.chain(0), **options)
        assert outputs_in(rollout(pair, padded, lengths, np.array(seeds), 1.5), prompts) == wanted
        assert run_rounds(pair, padded, Shape.chain(0), prompt_lengths=lengths, **options)[2].lengths.tolist() == [
            len(prompt) + 11 for prompt in prompts
        ]
        shapes.add(str(jax.tree.map(jnp.shape, jax.tree.leaves(state))))
    assert len(traces) == len(shapes) == 1
    with pytest.raises(RequestError, match="1 prompt tokens and 128 new ones exceed context_length 16"):
        specjax.start(pair, [[0]], context_length=16)
    with pytest.raises(RequestError, match="prompt_lengths must have"):
        specjax.start(pair, [[0]], prompt_lengths=[2])
    with pytest.raises(RequestError, match="sampling_seed must be integers"):
        jax.jit(lambda seed: specjax.start(pair, [[0]], sampling_seed=seed))(0.5)


@pytest.mark.parametrize("kernels", ["auto", exhaustive("interpret")])
def test_tree_attention_is_a_softmax_over_the_pages_and_the_ancestors(kernels):
    rng = np.random.default_rng(0)
    q, k, v, cache = (
        np.float32(rng.normal(size=shape))
        for shape in [(1, 3, 2, 128), (1, 3, 1, 128), (1, 3, 1, 128), (2, 4, 16, 128)]
    )
    mask = np.array([[[1, 0, 0], [1, 1, 0], [1, 0, 1]]], bool)
    pages = {"cache": cache, "page_table": np.array([[3, 1]]), "lengths": np.array([20])}
    out = specjax.tree_attention(q, k, v, mask, **pages, starts=np.array([[0, 0, 5]]), kernels=kernels)
    for node, start in enumerate([0, 0, 5]):
        keys, values = (
            np.vstack([plane[[3, 1]].reshape(32, -1)[start:20], own[0, mask[0, node], 0]])
            for plane, own in zip(cache, (k, v), strict=True)
        )
        weights = np.exp(q[0, node] @ keys.T / 128**0.5)
        np.testing.assert_allclose(out[0, node], weights @ values / weights.sum(1, keepdims=True), atol=1e-5)
    with pytest.raises(ConfigError, match=r"mask has shape \[1, 2, 3\], not \[1, 3, 3\]"):
        specjax.tree_attention(q, k, v, mask[:, :2], **pages)
    if jax.default_backend() == "cpu":
        with pytest.raises(ConfigError, match="kernels is pallas, but there are no Pallas kernels for CPUs"):
            specjax.tree_attention(q, k, v, mask, **pages, kernels="pallas")
