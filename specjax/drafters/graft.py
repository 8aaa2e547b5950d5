"""Grafts the continuations of matches onto the nodes of any drafter's tree, and keeps the best nodes of both.

Both are ranked by one model of the next token. With a chance that grows with the match's length, the target is copying,
and takes the token that followed the match. Otherwise it follows the drafter's distribution.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.drafters.base import Context
from specjax.drafters.matches import NO_TOKEN, Matches, matches_of_nodes
from specjax.drafters.tree import Shape, Tree

_DEEPEST = 15  # drafts on a path, unless the drafter's own are deeper
# Chosen on SmolLM2's greedy replies. A good drafter copies too, so where it rejects a match it is mostly right.
_EVEN_COPYING = 64  # tokens of a match after its first, at which copying is as likely as not
_EVEN_GUESS = 4  # tokens of a match, at which its next is as likely as all others that the drafter did not propose


@dataclass(frozen=True)
class Grafted(Shape):
    """A tree that is made from the drafter's proposal for the shape `drafted`, and from matches."""

    drafted: Shape

    @classmethod
    def onto(cls, drafted: Shape, nodes: int = 0) -> "Grafted":
        """With as many nodes as `drafted` has, or with `nodes` if that is more."""
        nodes = max(nodes, drafted.nodes)
        steps = max(drafted.steps, min(nodes - 1, _DEEPEST))
        return cls(steps=steps, topk=drafted.topk + 1, nodes=nodes, drafted=drafted)

    def __str__(self) -> str:
        return f"{self.drafted} with matches, in {self.nodes} nodes"


def drafted_shape(shape: Shape) -> Shape:
    """What the drafter is asked for."""
    return shape.drafted if isinstance(shape, Grafted) else shape


def graft(tree: Tree, context: Context, shape: Grafted, replies: Int[Array, "B ring"] | None = None) -> Tree:
    """With no match, the result has the tree's own nodes. `replies` has what each request may see of finished ones."""
    text = context.history
    roots = context.lengths
    if replies is not None:
        text = jnp.concatenate([replies, jnp.full_like(text[:, :1], NO_TOKEN), text], 1)
        roots += replies.shape[1] + 1
    return _merged(tree, matches_of_nodes(text, roots, tree, shape.steps), shape)


def _merged(tree: Tree, matches: Matches, shape: Grafted) -> Tree:
    requests, drafted = tree.tokens.shape
    node = jnp.arange(drafted)
    is_draft = (node > 0) & (node < tree.size[:, None])
    proposed = jnp.nan_to_num(jnp.exp(tree.edges())).clip(0, 1)  # a user's drafter may give any scores
    is_child = (tree.parents[:, None] == node[:, None]) & is_draft[:, None]  # [B, parent, child]
    is_copy = is_child & (tree.tokens[:, None] == matches.tokens[..., :1])

    # The drafter's nodes, scored again.
    copying = jnp.take_along_axis(_copying(matches.lengths), tree.parents, 1, mode="clip")
    chances = jnp.where(is_draft, copying * is_copy.any(1) + (1 - copying) * proposed, 0)
    edges = jnp.minimum(jnp.log(chances), 0).at[:, 0].set(0)
    ancestors = tree.ancestors()
    scores = jnp.where(ancestors, edges[:, None], 0).sum(-1)
    scores = jnp.where(ancestors, scores[:, None], 0).min(-1)  # however the sums round, none outscores its parent

    # A chain below each of them. If the drafter has its first token too, that node's own match carries on instead.
    step = jnp.arange(shape.steps)
    lengths = matches.lengths[..., None] + step
    unproposed = jnp.maximum(1 - (is_child * proposed[:, None]).sum(-1, keepdims=True), 0)
    guessed = jnp.where(step == 0, unproposed, 1) * lengths / (lengths + _EVEN_GUESS)
    chances = _copying(lengths) + (1 - _copying(lengths)) * guessed
    depths = ancestors.sum(-1, keepdims=True) + step
    exists = (matches.tokens != NO_TOKEN) & (depths <= shape.steps) & ~is_copy.any(-1, keepdims=True)
    chain_scores = scores[..., None] + jnp.cumsum(jnp.where(exists, jnp.log(chances), -jnp.inf), -1)
    chain_parents = jnp.where(step == 0, node[:, None], drafted + node[:, None] * shape.steps + step - 1)

    def candidates(of_tree: Array, of_chains: Array) -> Array:
        of_chains = jnp.broadcast_to(of_chains, exists.shape).reshape(requests, -1)
        return jnp.concatenate([of_tree[:, 1:], of_chains], 1)

    return Tree.best(
        tree.tokens[:, 0],
        tokens=candidates(tree.tokens, jnp.maximum(matches.tokens, 0)),
        parents=candidates(tree.parents, chain_parents) - 1,
        scores=candidates(scores, chain_scores),
        nodes=shape.nodes,
    )


def _copying(lengths: Int[Array, "*T"]) -> Float[Array, "*T"]:
    after_first = jnp.maximum(lengths - 1, 0)
    return after_first / (after_first + _EVEN_COPYING)
