"""The public steps. Each is a pure jitted function that consumes its `state` and returns the next."""

import functools

import jax

from specjax.drafters.tree import Shape, Tree
from specjax.step.prefill import prefill_chunk
from specjax.step.propose import propose_trees
from specjax.step.state import Batch, Chunk, Pair, Round, State
from specjax.step.verify import commit_path, forward_tree, walk_tree

_step = functools.partial(jax.jit, donate_argnames="state")


@_step
def prefill(pair: Pair, state: State, chunk: Chunk) -> tuple[State, Round]:
    """Reads prompt tiles into both caches. A tile that ends its prompt emits the request's first token."""
    return prefill_chunk(pair, state, chunk)


@functools.partial(_step, static_argnames=("shape", "rejection"))
def draft(pair: Pair, state: State, batch: Batch, shape: Shape, *, rejection: bool = False) -> tuple[State, Tree]:
    """Proposes a tree for each request. For the plain shape that is the root alone, and no drafter runs."""
    return propose_trees(pair, state, batch, shape=shape, rejection=rejection)


@functools.partial(_step, static_argnames=("budget", "rejection", "steps"))
def verify(
    pair: Pair,
    state: State,
    batch: Batch,
    tree: Tree,
    *,
    budget: int | None = None,
    rejection: bool = False,
    steps: int | None = None,
) -> tuple[State, Round]:
    """Runs the target over the trees, emits each accepted path and the token after it, and commits the path.

    With a `budget`, only that many nodes of the whole batch are verified. `rejection` must be as in `draft`.
    `steps` bounds the trees' depth, which narrows the result and the drafter's work on it.
    """
    sampled = forward_tree(pair, state, batch, tree=tree, budget=budget, rejection=rejection)
    path = walk_tree(sampled, steps)
    return commit_path(pair, state, batch, sampled=sampled, path=path)


@functools.partial(_step, static_argnames=("shape", "budget", "rejection"))
def decode_step(
    pair: Pair, state: State, batch: Batch, shape: Shape, *, budget: int | None = None, rejection: bool = False
) -> tuple[State, Round]:
    """One whole round: `draft` and `verify` as one program."""
    state, tree = draft(pair, state, batch, shape, rejection=rejection)
    return verify(pair, state, batch, tree, budget=budget, rejection=rejection, steps=shape.steps)
