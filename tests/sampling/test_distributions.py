"""Whole rounds against exact distributions, on models whose next token depends on the last one alone.

Hazards 7, 8, 9 and the filters of 10.
"""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import specjax
from specjax import Shape
from specjax.drafters.standalone import Standalone
from specjax.drafters.tree import PLAIN
from specjax.models.decoder import Decoder
from specjax.models.registry import read_config
from specjax.step.state import Pair
from specjax.weights.source import Weights
from tests.support.marks import exhaustive, slow
from tests.support.rounds import prefilled
from tests.support.rules import block_verification, take_the_last_node

BATCH, LENGTH = 2000, 4  # the first token comes from prefill, and three from rounds
TARGET = np.array([[0.5, 0.3, 0.2], [0.1, 0.3, 0.6], [0.35, 0.45, 0.2]])
# Sure of itself after some tokens and not after others, so that the planner has something to go by.
DRAFT = np.array([[0.1, 0.2, 0.7], [0.02, 0.03, 0.95], [0.4, 0.3, 0.3]])
CHAIN, TREE = Shape.chain(2), Shape(2, 2, 5)
FITS, FAILS = 1e-3, 1e-9


def bigram(table):
    """A decoder whose one layer does nothing, and whose head holds the table."""
    table = np.broadcast_to(table, (3, 3))

    class Fixed(Weights):
        def take(self, name, *shape):
            if name in ("embed_tokens.weight", "lm_head.weight"):
                matrix = np.eye(3) if name.startswith("embed") else np.log(table + 1e-300).T / 2
                return jnp.float32(np.pad(matrix, [(0, 0), (0, 1)]))  # the final norm doubles a one-hot row
            return jnp.ones(shape) if len(shape) == 1 else jnp.zeros(shape)

    sizes = dict.fromkeys(("num_hidden_layers", "num_attention_heads", "intermediate_size"), 1)
    config = {"model_type": "llama", "vocab_size": 3, "hidden_size": 4, "head_dim": 2, "rms_norm_eps": 0, **sizes}
    return Decoder(Fixed("", {}, "float32"), read_config(config, ""))


def pair_of(target=TARGET, draft=DRAFT, kind=Standalone):
    return Pair(bigram(target), kind(bigram(draft), 3))


def draws(pair, shape, batches=10, budget=None, rejection=False, accept=None, **options):
    """The texts, and the mean number of drafts that the first round accepted."""
    texts, options = [], {"temperature": 1.0, "max_new_tokens": LENGTH, "chunk_size": 1, "page_size": 8} | options
    for i in range(batches):
        state, batch = prefilled(pair, [[0]] * BATCH, sampling_seed=range(i * BATCH, (i + 1) * BATCH), **options)
        for step in range(LENGTH - 1):
            state, done = specjax.decode_step(
                pair, state, batch, shape, budget=budget, rejection=rejection, accept=accept
            )
            accepted = np.asarray(done.accepted).mean() if step == 0 else accepted
        texts.append(np.asarray(state.history)[:, 1:])
    return np.concatenate(texts), accepted


def p_value(texts, table):
    table = np.broadcast_to(table, (3, 3))
    assert texts.min() >= 0
    counts = np.bincount(texts @ 3 ** np.arange(LENGTH)[::-1], minlength=3**LENGTH)
    exact = np.array([table[(0, *t[:-1]), t].prod() for t in itertools.product(range(3), repeat=LENGTH)])
    assert counts[exact == 0].sum() == 0
    return stats.chisquare(counts[exact > 0], exact[exact > 0] / exact.sum() * len(texts)).pvalue


@pytest.mark.slow
def test_shared_noise_gives_the_targets_distribution_and_one_text_for_every_shape():
    plain, _ = draws(pair_of(), PLAIN)
    assert p_value(plain, TARGET) > FITS
    for shape, budget in ((CHAIN, None), (TREE, None), (TREE, 2 * BATCH)):
        texts, accepted = draws(pair_of(), shape, budget=budget)
        np.testing.assert_array_equal(texts, plain)
        assert accepted > 0.4


def test_the_test_notices_a_planted_bias():
    assert p_value(draws(pair_of(), PLAIN, temperature=0.9)[0], TARGET) < FAILS


@pytest.mark.slow
@pytest.mark.parametrize("rejection", [False, True])
def test_hazard_7_a_poor_draft_leaves_no_trace(rejection):
    target, draft = [0.5, 0.3, 0.2], [0.1, 0.2, 0.7]
    texts, accepted = draws(pair_of(target, draft), CHAIN, batches=100, rejection=rejection)
    assert p_value(texts, target) > FITS
    if rejection:  # a draft is kept with probability sum(min(p, q)), which is a half
        assert accepted == pytest.approx(0.5 + 0.25, abs=0.06)


@pytest.mark.slow
def test_rejection_is_lossless_under_the_planner_and_beside_greedy_requests():
    temperature = [1.0, 1.0, 1.0, 0.0] * (BATCH // 4)
    texts, accepted = draws(pair_of(), CHAIN, 20, int(1.7 * BATCH), rejection=True, temperature=temperature)
    sampled = np.array(temperature * 20) > 0
    assert p_value(texts[sampled], TARGET) > FITS
    assert (texts[~sampled] == 0).all()
    assert 0.2 < accepted < 0.7


@pytest.mark.parametrize("budget", [slow(None), exhaustive(int(2.2 * BATCH))])
def test_block_verification_from_the_manual_is_lossless_and_accepts_more(budget):
    texts, accepted = draws(pair_of(), CHAIN, 20, budget, rejection=True, accept=block_verification())
    assert p_value(texts, TARGET) > FITS
    if budget is None:  # the same drafts meet both rules
        assert accepted > draws(pair_of(), CHAIN, 20, rejection=True)[1] + 0.05


@pytest.mark.exhaustive
def test_a_rule_sees_the_filtered_distribution_and_the_test_notices_a_lossy_one():
    texts, _ = draws(pair_of(), CHAIN, rejection=True, accept=block_verification(), top_k=2)
    table = TARGET * [[1, 1, 0], [0, 1, 1], [1, 1, 0]]
    assert p_value(texts, table / table.sum(1, keepdims=True)) > FITS
    assert p_value(draws(pair_of(), PLAIN, accept=take_the_last_node)[0], TARGET) > FITS
    assert p_value(draws(pair_of(), TREE, accept=take_the_last_node)[0], TARGET) < FAILS


class Peeking(Standalone):
    """Scores a draft by its own token, so that the planner's choice depends on the draw."""

    def propose(self, state, context, shape):
        tree, state = super().propose(state, context, shape)
        return tree._replace(scores=jnp.cumsum(-0.1 - tree.tokens, 1).at[:, 0].set(0)), state


class Picking(Standalone):
    """Proposes its argmax, whatever the temperature."""

    def propose(self, state, context, shape):
        tree, state = super().propose(state, context, shape)
        return tree._replace(tokens=tree.tokens.at[:, 1:].set(tree.logits.argmax(-1))), state


def test_the_test_notices_a_planner_that_peeks():
    texts, _ = draws(pair_of(kind=Peeking), CHAIN, budget=int(1.7 * BATCH), rejection=True)
    assert p_value(texts, TARGET) < FAILS


@pytest.mark.slow
def test_hazard_8_a_picked_draft_is_not_taken_for_a_sampled_one():
    target = [0.3, 0.7, 0]
    pair = pair_of(target, [0.6, 0.4, 0], Picking)
    texts, accepted = draws(pair, CHAIN)
    assert p_value(texts, target) > FITS
    assert accepted == pytest.approx(0.3 + 0.3**2, abs=0.05)
    # The fault itself: p / q applied to a pick emits token 0 half of the time.
    assert (draws(pair, CHAIN, rejection=True)[0][:, 1] == 0).mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("rejection", [False, True])
def test_hazard_9_edge_values(rejection):
    texts, accepted = draws(pair_of(TARGET, TARGET), CHAIN, rejection=rejection)
    assert p_value(texts, TARGET) > FITS
    assert accepted == pytest.approx(2, abs=0.002)
    impossible = [0.5, 0.5, 0]
    assert p_value(draws(pair_of(impossible, [0, 0, 1]), CHAIN, rejection=rejection)[0], impossible) > FITS
    for options in ({"temperature": 1e-6}, {"top_k": 1}):
        assert (draws(pair_of(), CHAIN, 1, rejection=rejection, **options)[0] == 0).all()


@pytest.mark.parametrize("rejection", [False, True])
@pytest.mark.parametrize(
    "options, kept",
    [
        ({"top_k": 2}, [[1, 1, 0], [0, 1, 1], [1, 1, 0]]),
        ({"top_p": 0.55}, [[1, 1, 0], [0, 0, 1], [1, 1, 0]]),
        ({"min_p": 0.42}, [[1, 1, 0], [0, 1, 1], [1, 1, 1]]),
        ({"temperature": 2.0}, 1),
    ],
    ids=["top_k", "top_p", "min_p", "temperature"],
)
def test_options_apply_at_drafted_positions(options, kept, rejection):
    table = TARGET ** (1 / options.get("temperature", 1)) * kept
    texts, _ = draws(pair_of(), CHAIN, rejection=rejection, **options)
    assert p_value(texts, table / table.sum(1, keepdims=True)) > FITS


def test_hazard_1_the_lower_id_wins_an_exact_tie():
    pair = pair_of([0.2, 0.4, 0.4], [0.1, 0.2, 0.7])
    for shape, rejection in ((PLAIN, False), (CHAIN, False), (CHAIN, True), (TREE, False)):
        assert (draws(pair, shape, 1, rejection=rejection, temperature=0.0)[0] == 1).all()
