"""Matches grafted onto a drafter's tree, against a best-first search in plain Python."""

import heapq
import math

import jax
import numpy as np
import pytest

from specjax import Context, Shape, Tree
from specjax.drafters.graft import Grafted, graft
from specjax.drafters.replies import ReplyPiece, no_replies, visible_to, with_piece
from tests.support.rounds import paths_of

DRAFTED = Shape(3, 3, 8)
SHAPE = Grafted.onto(DRAFTED, 12)
REQUESTS, WIDTH, RING = 64, 40, 24


def random_trees(rng, roots, vocab):
    """As arrays, and for each request as the chance of each child of each path."""
    tokens, parents = np.zeros((2, REQUESTS, DRAFTED.nodes), np.int32)
    scores = np.full(tokens.shape, -np.inf, np.float32)
    tokens[:, 0], scores[:, 0] = roots, 0
    size = rng.integers(1, DRAFTED.nodes + 1, REQUESTS)
    children = [{} for _ in roots]
    for row, own in enumerate(children):
        paths = [()]
        for node in range(1, size[row]):
            parent = rng.choice([i for i, p in enumerate(paths) if len(p) < 3 and len(own.get(p, ())) < 3])
            siblings = own.setdefault(paths[parent], {})
            token = int(rng.choice([token for token in range(vocab) if token not in siblings]))
            siblings[token] = rng.uniform(0.1, 0.95) * (1 - sum(siblings.values()))
            paths.append((*paths[parent], token))
            tokens[row, node], parents[row, node] = token, parent
            scores[row, node] = scores[row, parent] + math.log(siblings[token])
    return Tree(tokens, parents, scores, size), children


def longest_match(text, path):
    """Its length, and its continuation as far as it could be drafted."""
    whole = [*text, *path]
    length, end = 0, 0
    for place in range(min(len(text), len(whole) - 1)):
        own = next((n for n in range(16) if n > place or whole[place - n] != whole[-1 - n]), 16)
        length, end = max((length, end), (own, place))
    following = (whole[end + 1 :] * SHAPE.steps)[: SHAPE.steps]
    following = following[: following.index(-1)] if -1 in following else following
    return (length, following) if length and following else (0, [])


def best_paths(text, children):
    drafted = {(), *((*path, token) for path in children for token in children[path])}
    heap = [(-1.0, (), None)]
    best = {}
    while heap and len(best) < SHAPE.nodes:
        value, path, match = heapq.heappop(heap)
        best[path] = math.log(-value)
        length, following = longest_match(text, path) if path in drafted else match
        proposed = children.get(path, {})
        chances = dict(proposed)
        if following:
            copying = (length - 1) / (length + 63)
            chances.setdefault(following[0], (1 - sum(proposed.values())) * length / (length + 4))
            chances = {token: (1 - copying) * p + copying * (token == following[0]) for token, p in chances.items()}
        for token, chance in chances.items() if len(path) < SHAPE.steps else ():
            heapq.heappush(heap, (value * chance, (*path, token), (length + 1, following[1:])))
    return best


@jax.jit
def grafted(tree, history, lengths, replies):
    return graft(tree, Context(history, tree.tokens[:, 0], lengths, *[None] * 4), SHAPE, replies)


def row_of(trees, row):
    size = trees.size[row]
    return trees.tokens[row, 1:size], trees.parents[row, 1:size], trees.scores[row, :size]


@pytest.mark.parametrize("vocab, has_replies", [(4, False), (30, False), (4, True), (30, True)])
def test_it_keeps_the_best_nodes_of_both(vocab, has_replies):
    """The history goes on past each root, as a slot's does after a longer request."""
    rng = np.random.default_rng(vocab)
    history = rng.integers(0, vocab, (REQUESTS, WIDTH), np.int32)
    history[::4, 20:] = history[::4, :20]
    lengths = rng.integers(0, WIDTH, REQUESTS, np.int32)
    replies = np.where(rng.random((REQUESTS, RING)) < 0.1, -1, history[:, 8 : 8 + RING]) if has_replies else None
    trees, children = random_trees(rng, history[np.arange(REQUESTS), lengths], vocab)
    result = jax.device_get(grafted(trees, history, lengths, replies))
    deepest = 0
    for row in range(REQUESTS):
        before = [*replies[row].tolist(), -1] if has_replies else []
        best = best_paths(before + history[row, : lengths[row] + 1].tolist(), children[row])
        tokens, parents, scores = row_of(result, row)
        assert paths_of(tokens, parents) == set(best) - {()}
        np.testing.assert_allclose(scores, list(best.values()), atol=1e-4)
        deepest = max(deepest, *map(len, best))
    assert deepest == SHAPE.steps > DRAFTED.steps


def test_with_no_match_the_tree_is_the_drafters():
    history = np.tile(np.arange(100, 100 + WIDTH, dtype=np.int32), (REQUESTS, 1))
    trees, _ = random_trees(np.random.default_rng(0), history[:, 9], vocab=30)
    result = jax.device_get(grafted(trees, history, np.full(REQUESTS, 9, np.int32), None))
    for row in range(REQUESTS):
        assert paths_of(*row_of(result, row)[:2]) == paths_of(*row_of(trees, row)[:2])
        np.testing.assert_allclose(row_of(result, row)[2], np.sort(row_of(trees, row)[2])[::-1], atol=1e-5)


def test_any_scores_give_a_tree_with_parents_first():
    rng = np.random.default_rng(0)
    history = rng.integers(0, 4, (REQUESTS, WIDTH), np.int32)
    trees, _ = random_trees(rng, history[:, 30], vocab=4)
    trees = trees._replace(scores=rng.choice(np.float32([np.nan, np.inf, -np.inf, 0, 3, -1]), trees.scores.shape))
    result = jax.device_get(grafted(trees, history, np.full(REQUESTS, 30, np.int32), None))
    assert (result.parents[:, 1:] < np.arange(1, SHAPE.nodes)).all()
    assert (result.scores <= 0).all() and (result.tokens >= 0).all() and result.size.max() == SHAPE.nodes


def test_the_ring_shows_only_a_salts_own_tokens_and_drops_the_oldest():
    ring = no_replies(6)
    for start, tag, tokens in [(0, (7, 1), [10, 11, 12, -1]), (4, (7, 2), [20, 21, -1])]:
        piece = ReplyPiece(start, len(tokens), np.int32(tag), np.int32(tokens + [99] * (5 - len(tokens))))
        ring = with_piece(ring, piece)
    seen = visible_to(ring, np.int32([(7, 1), (7, 2), (8, 2), (-1, -1)]))
    assert seen.tolist() == [[-1, 11, 12, -1, -1, -1], [-1, -1, -1, -1, 20, 21], [-1] * 6, [-1] * 6]


@pytest.mark.exhaustive
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_it_lowers_with_the_largest_ring(platform):
    trees, _ = random_trees(np.random.default_rng(0), np.zeros(REQUESTS), vocab=4)
    sizes = [(REQUESTS, 2**17), (REQUESTS,), (REQUESTS, 2**18)]
    traced = grafted.trace(trees, *(jax.ShapeDtypeStruct(size, np.int32) for size in sizes))
    assert traced.lower(lowering_platforms=(platform,)).out_info.tokens.shape == (REQUESTS, SHAPE.nodes)
