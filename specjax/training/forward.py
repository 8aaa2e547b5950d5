"""The drafters over whole rows, with the true tokens in place of drafts. Their layers are the ones that serve.

Every method has one form here. A row gives context keys. Each anchor then drafts as a root would in serving: it sees
its conversation's context strictly before itself, and the keys of its own block or chain.
"""

import functools
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.drafters.block import BlockDrafter
from specjax.drafters.dflash2 import DFlash2, LayerConvolutions
from specjax.drafters.eagle import Eagle
from specjax.drafters.examples import at
from specjax.layers.batch import ForwardBatch
from specjax.layers.decoder_layer import DecoderLayer
from specjax.layers.kv_cache import KV
from specjax.layers.norm import normed
from specjax.training.attention import RowKV, row_cache
from specjax.training.rows import Rows
from specjax.weights.sharding import whole

# Keeps the weights' products for the backward pass, and recomputes attention and all that is elementwise.
_rematerialised = functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable)


def draft_hidden(
    drafter: Eagle | BlockDrafter,
    rows: Rows,
    *,
    taps: Float[Array, "R T features"],
    anchors: Int[Array, "R A"],
    steps: int,
) -> Float[Array, "R A S hidden"]:
    """The input of the drafter's head for each anchor's drafts. Draft s is for the token s + 1 after the anchor."""
    if isinstance(drafter, Eagle):
        hidden = _chains(drafter, rows, taps=taps, anchors=anchors, steps=steps)
    else:
        hidden = _blocks(drafter, rows, taps=taps, anchors=anchors)[:, :steps]
    return hidden.reshape(*anchors.shape, *hidden.shape[1:])


def _requests_at(positions: Int[Array, "R A"], width: int) -> ForwardBatch:
    """A request that goes on from each of these positions. `RowKV` has no pages, so their table is empty."""
    starts = jnp.ravel(positions)
    return ForwardBatch.causal(page_table=jnp.zeros((len(starts), 0), jnp.int32), starts=starts, width=width)


def _chains(
    drafter: Eagle, rows: Rows, *, taps: Float[Array, "R T features"], anchors: Int[Array, "R A"], steps: int
) -> Float[Array, "B S hidden"]:
    """EAGLE-3's training-time test: each step reads the true token, and the drafter's own feature from the last."""
    # As in serving, a row joins a token with the feature before it, so a conversation's first row is never seen.
    features_before = jnp.roll(drafter.reduce(taps), 1, 1)
    roots = at(rows.positions, anchors)
    cache = row_cache(anchors - roots, _eagle_contexts(drafter, rows, features_before))
    chain = _requests_at(roots, steps)
    root_features = at(features_before, anchors).reshape(anchors.size, 1, -1)
    if drafter.mask_hidden is not None:  # P-EAGLE's chain is one pass over masks
        tokens, features = drafter.masked_rows(at(rows.tokens, anchors).ravel(), root_features, steps)
        stream = drafter.forward(tokens, features, chain, cache=cache).streams[-1]
        return chain.unpack(normed(stream, drafter.norm))

    def step(carry: tuple[Array, Any], depth: Array) -> tuple[tuple[Array, Any], Array]:
        features, pending = carry
        tokens = at(rows.tokens, anchors + depth).reshape(-1, 1)
        batch = chain.replace(positions=chain.positions[:, depth, None], mask=chain.mask[:, depth, None], offset=depth)
        output = drafter.forward(tokens, features, batch, cache=cache, pending=pending)
        stream = output.streams[-1]
        return (drafter.next_features(stream)[:, None], output.pending), normed(stream, drafter.norm)

    start = (root_features, drafter.stack.empty_pending(anchors.size, steps))
    _, hidden = jax.lax.scan(_rematerialised(step, prevent_cse=False), start, jnp.arange(steps))
    return hidden.swapaxes(0, 1)


def _eagle_contexts(drafter: Eagle, rows: Rows, features: Float[Array, "R T hidden"]) -> Sequence[KV | None]:
    """Only the keys are kept, so the compiler drops the last layer's attention and MLP."""
    batch = _requests_at(rows.positions, 1)
    batch = batch.replace(stored=jnp.ones_like(batch.positions, bool))
    origins = jnp.arange(features.shape[1]) - rows.positions
    empty = row_cache(origins, [None] * len(drafter.stack.layers))
    tokens = jnp.reshape(rows.tokens, (-1, 1))
    output = drafter.forward(tokens, features.reshape(len(tokens), 1, -1), batch, cache=empty)
    return [cast(RowKV, state).context for state in output.cache.states]


def _blocks(
    drafter: BlockDrafter, rows: Rows, *, taps: Float[Array, "R T features"], anchors: Int[Array, "R A"]
) -> Float[Array, "B drafts hidden"]:
    """All blocks in one pass."""
    contexts = drafter.context(taps.reshape(-1, 1, taps.shape[-1]), _requests_at(rows.positions, 1))
    contexts = jax.tree.map(lambda plane: plane.reshape(*taps.shape[:2], *plane.shape[2:]), contexts)
    roots = at(rows.positions, anchors)
    batch = _requests_at(roots, drafter.layout.slots)
    batch = batch.replace(mask=jnp.ones_like(batch.mask))

    @_rematerialised
    def run(layer: DecoderLayer, convolutions: LayerConvolutions | None, x: Array, context: KV) -> Array:
        state = RowKV(anchors - roots, context)
        if convolutions is None:
            return layer(x, batch, state).y
        return convolutions.around(layer, whole(x), batch, state, jnp.asarray(0))

    x = drafter.block_inputs(at(rows.tokens, anchors).ravel())
    for number, (layer, context) in enumerate(zip(drafter.stack.layers, contexts, strict=True)):
        x = run(layer, drafter.convolutions[number] if isinstance(drafter, DFlash2) else None, x, context)
    return drafter.block_outputs(x)
