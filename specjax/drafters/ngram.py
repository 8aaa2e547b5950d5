"""NGRAM: proposes what followed earlier occurrences of the request's latest tokens. It has no weights."""

from typing import Any

import jax.numpy as jnp

from kernels_pallas.accept import largest
from specjax.drafters.base import Context, Drafter
from specjax.drafters.tree import Shape, Tree


class Ngram(Drafter):
    """Merges the continuations of the `topk` longest matches (the latest among equals) into one tree."""

    name = "NGRAM"

    def __init__(self, max_match: int | None = None, breadth: int | None = None):
        self.max_match, self.breadth = max_match or 18, breadth or 10

    def shapes(self) -> tuple[Shape, ...]:
        return (Shape(11, self.breadth, 12), Shape.chain(3))

    def pin(self, steps: int | None, topk: int | None, nodes: int | None) -> Shape:
        topk = topk or self.breadth
        return super().pin(steps or (nodes - 1 if nodes else None), topk, nodes)

    def propose(self, state: Any, context: Context, shape: Shape) -> tuple[Tree, Any]:
        history, root = context.history, context.lengths[:, None]
        places = jnp.arange(history.shape[1])

        # For each earlier place, how many tokens ending there equal those ending at the root.
        back = jnp.arange(self.max_match)
        suffix = jnp.take_along_axis(history, root - back, 1, mode="clip")
        padded = jnp.pad(history, [(0, 0), (self.max_match, 0)], constant_values=-1)
        going, matched = places < root, jnp.zeros_like(history)
        for i in range(self.max_match):
            going &= padded[:, self.max_match - i :][:, : len(places)] == suffix[:, i, None]
            matched += going
        order, ends = largest((matched * len(places) + places).astype(jnp.float32), min(shape.topk, len(places)))
        lengths = order.astype(jnp.int32) // len(places)

        # A continuation that reaches the root goes round again, as the text would if it kept repeating.
        depth = jnp.arange(shape.steps)
        sources = ends[..., None] + 1 + depth % jnp.maximum(root - ends, 1)[..., None]
        tokens = jnp.take_along_axis(history[:, None], sources, 2, mode="clip")  # [B, K, S]

        # Longer matches get more of the vote, and are likelier to go on. The planner calibrates the rest.
        votes = jnp.where(lengths > 0, 2.0 ** jnp.minimum(lengths, 8), 0)
        votes /= jnp.maximum(votes.sum(1, keepdims=True), 1)
        run = lengths[..., None] + depth
        chance = votes[..., None] * jnp.cumprod(run / (run + 2), -1)
        shared = jnp.cumprod(tokens[:, :, None] == tokens[:, None], -1)  # [B, K, K, S]: the same path so far
        owner = shared.argmax(2)  # the first match with this path stands for it
        unique = owner == jnp.arange(tokens.shape[1])[:, None]
        scores = jnp.where(unique, jnp.log((shared * chance[:, None]).sum(2)), -jnp.inf)
        parents = jnp.where(depth > 0, jnp.roll(owner, 1, -1) * shape.steps + depth - 1, -1)
        tokens, parents, scores = (x.reshape(len(history), -1) for x in (tokens, parents, scores))
        return Tree.best(context.root, tokens, parents, scores, shape.nodes), state
