"""The public steps. Each is a pure jitted function that consumes its `state` and returns the next."""

import functools

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array

from specjax.drafters.tree import Shape, Tree
from specjax.sampling.logprobs import token_logprobs
from specjax.sampling.own_rule import Rule
from specjax.step.prefill import Wanted, prefill_chunk
from specjax.step.propose import propose_trees
from specjax.step.state import Batch, Chunk, Pair, Round, State
from specjax.step.verify import commit_path, forward_tree, walk_tree

_step = functools.partial(jax.jit, donate_argnames="state")


@functools.partial(_step, static_argnames="return_logprobs")
def prefill(pair: Pair, state: State, chunk: Chunk, *, return_logprobs: bool = False) -> tuple[State, Round]:
    """Reads prompt tiles into both caches. A tile that ends its prompt emits the request's first token."""
    return prefill_chunk(pair, state, chunk, Wanted(logprobs=return_logprobs))


@functools.partial(_step, static_argnames=("shape", "rejection"))
def draft(pair: Pair, state: State, batch: Batch, shape: Shape, *, rejection: bool = False) -> tuple[State, Tree]:
    """Proposes a tree for each request. For the plain shape that is the root alone, and no drafter runs."""
    return propose_trees(pair, state, batch, shape=shape, rejection=rejection)


@functools.partial(
    _step, static_argnames=("budget", "rejection", "steps", "accept", "return_logprobs", "return_logits", "taps")
)
def verify(
    pair: Pair,
    state: State,
    batch: Batch,
    tree: Tree,
    *,
    budget: int | None = None,
    rejection: bool = False,
    steps: int | None = None,
    accept: Rule | None = None,
    return_logprobs: bool = False,
    return_logits: bool = False,
    taps: tuple[int, ...] = (),
) -> tuple[State, Round]:
    """Runs the target over the trees, emits each accepted path and the token after it, and commits the path.

    With a `budget`, only that many nodes of the whole batch are verified. `rejection` must be as in `draft`.
    `steps` bounds the trees' depth, which narrows the result and the drafter's work on it. `accept` replaces our rule.
    The result has the emitted tokens' logprobs, and each node's logits and tapped streams, if they are asked for.
    """
    pair.target.check_taps(taps)
    batch = batch._replace(accept=None if accept is None else Partial(accept))
    sampled = forward_tree(pair, state, batch, tree=tree, budget=budget, rejection=rejection)
    path = walk_tree(sampled, steps)
    state, done = commit_path(pair, state, batch, sampled=sampled, path=path)

    assert sampled.logits is not None and sampled.output is not None
    was_verified = jnp.arange(tree.tokens.shape[1]) < done.verified[:, None]

    def of_nodes(rows: Array) -> Array:
        return jnp.where(was_verified[..., None], sampled.forward_batch.unpack(rows), 0)

    if return_logprobs:
        along_path = jnp.take_along_axis(of_nodes(sampled.logits), done.path[..., None], 1, mode="clip")
        logprobs = token_logprobs(along_path, done.tokens, batch.sampling.temperature)
        done = done._replace(logprobs=jnp.where(jnp.arange(logprobs.shape[1]) < done.counts[:, None], logprobs, 0))
    return state, done._replace(
        logits=of_nodes(sampled.logits) if return_logits else None,
        features=of_nodes(pair.target.features(sampled.output, taps)) if taps else None,
    )


@functools.partial(_step, static_argnames=("shape", "budget", "rejection", "accept", "return_logprobs"))
def decode_step(
    pair: Pair,
    state: State,
    batch: Batch,
    shape: Shape,
    *,
    budget: int | None = None,
    rejection: bool = False,
    accept: Rule | None = None,
    return_logprobs: bool = False,
) -> tuple[State, Round]:
    """One whole round: `draft` and `verify` as one program."""
    state, tree = draft(pair, state, batch, shape, rejection=rejection)
    return verify(
        pair,
        state,
        batch,
        tree,
        budget=budget,
        rejection=rejection,
        steps=shape.steps,
        accept=accept,
        return_logprobs=return_logprobs,
    )
