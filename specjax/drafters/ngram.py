"""NGRAM: proposes what followed earlier occurrences of the request's latest tokens. It has no weights."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from kernels_pallas.accept import largest
from specjax.drafters.base import Context, Drafter
from specjax.drafters.matches import match_lengths
from specjax.drafters.tree import Shape, Tree


class Ngram(Drafter):
    """Merges the continuations of the `topk` longest matches (the latest among equals) into one tree."""

    name = "NGRAM"

    def __init__(self, max_match: int | None = None, breadth: int | None = None):
        self.max_match = max_match or 18
        self.breadth = breadth or 10

    def shapes(self) -> tuple[Shape, ...]:
        return (Shape(steps=11, topk=self.breadth, nodes=12), Shape.chain(3))

    def pin(self, steps: int | None, topk: int | None, nodes: int | None) -> Shape:
        if not steps:
            steps = nodes - 1 if nodes else None
        return super().pin(steps, topk or self.breadth, nodes)

    def _longest_matches(self, context: Context, count: int) -> tuple[Int[Array, "B K"], Int[Array, "B K"]]:
        """The earlier places whose last tokens equal the most of those that end at the root, and how many do."""
        history = context.history
        root = context.lengths[:, None]
        width = history.shape[1]
        places = jnp.arange(width)
        suffix = jnp.take_along_axis(history, root - jnp.arange(self.max_match), 1, mode="clip")  # the root first
        matched = jnp.where(places < root, match_lengths(history, suffix), 0)
        # One number ranks a place: first by the length of its match, and then by how late it is.
        ranks, ends = largest((matched * width + places).astype(jnp.float32), min(count, width), context.backend)
        return ends, ranks.astype(jnp.int32) // width

    def propose(self, state: Any, context: Context, shape: Shape) -> tuple[Tree, Any]:
        history = context.history
        root = context.lengths[:, None]
        ends, lengths = self._longest_matches(context, shape.topk)

        # A continuation that reaches the root goes round again, as the text would if it kept repeating.
        depth = jnp.arange(shape.steps)
        sources = ends[..., None] + 1 + depth % jnp.maximum(root - ends, 1)[..., None]
        tokens = jnp.take_along_axis(history[:, None], sources, 2, mode="clip")  # [B, K, S]

        # Longer matches get more of the vote, and are likelier to go on. The planner calibrates the rest.
        votes = jnp.where(lengths > 0, 2.0 ** jnp.minimum(lengths, 8), 0)
        votes /= jnp.maximum(votes.sum(1, keepdims=True), 1)
        run = lengths[..., None] + depth
        chance = votes[..., None] * jnp.cumprod(run / (run + 2), -1)

        # Continuations that begin alike share those nodes, and their chances add up.
        shared = jnp.cumprod(tokens[:, :, None] == tokens[:, None], -1)  # [B, K, K, S]: the same path so far
        owner = shared.argmax(2)  # the first match with this path stands for it
        unique = owner == jnp.arange(tokens.shape[1])[:, None]
        scores = jnp.where(unique, jnp.log((shared * chance[:, None]).sum(2)), -jnp.inf)
        parents = jnp.where(depth > 0, jnp.roll(owner, 1, -1) * shape.steps + depth - 1, -1)
        tokens, parents, scores = (x.reshape(len(history), -1) for x in (tokens, parents, scores))
        return Tree.best(context.root, tokens=tokens, parents=parents, scores=scores, nodes=shape.nodes), state
