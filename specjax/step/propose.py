"""Asks the drafter for a batch's trees."""

import dataclasses

import jax.numpy as jnp

from specjax.drafters.graft import Grafted, drafted_shape, graft
from specjax.drafters.own import vetted
from specjax.drafters.penalties import Penalties, Tallied
from specjax.drafters.replies import visible_to
from specjax.drafters.tree import Shape, Tree
from specjax.step.state import Batch, Pair, State, context_of


def propose_trees(
    pair: Pair, state: State, batch: Batch, *, shape: Shape, rejection: bool, penalties: Penalties | None = None
) -> tuple[State, Tree]:
    context = context_of(state, batch, rejection)
    if shape.nodes == 1:
        nothing = jnp.zeros((len(context.root), 0), jnp.int32)
        return state, Tree.chain(context.root, nothing, nothing.astype(jnp.float32))
    if rejection and shape.topk > 1:
        raise ValueError(f"rejection sampling needs a chain, not a {shape}")
    if penalties is not None:
        tally = penalties.tally(context.history, context.text_lengths, width=pair.target.config.vocab_size)
        context = dataclasses.replace(context, penalties=Tallied(penalties, tally))
    drafted = drafted_shape(shape)
    tree, draft_state = pair.drafter.propose(state.draft, context, drafted)
    tree = vetted(pair.drafter, tree, root=context.root, shape=drafted, vocab=pair.target.config.vocab_size)
    if isinstance(shape, Grafted):
        tree = graft(tree, context, shape, visible_to(state.replies, batch.salt_tags))
    return state._replace(draft=draft_state), tree
