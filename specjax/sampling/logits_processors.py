"""Penalties, bias, the user's processors, grammars and the minimum length, at each node from its own ancestors."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.drafters.base import Context
from specjax.drafters.penalties import IN_OUTPUT, Penalties
from specjax.drafters.tree import Tree
from specjax.layers.batch import ForwardBatch
from specjax.sampling.columns import Columns, edit_columns
from specjax.sampling.metadata import SamplingMetadata, request_of_each_row


def process_logits(
    logits: Float[Array, "T V"],
    metadata: SamplingMetadata,
    *,
    context: Context,
    tree: Tree,
    forward_batch: ForwardBatch,
) -> Float[Array, "T V"]:
    """Applies them in the order above. A row that is left with no token gets a NaN.

    The user's processors take whole rows, so with any of them each device must have all the logits.
    """
    return edit_columns(_process_columns, logits, metadata, context, tree, forward_batch)


def _process_columns(
    logits: Float[Array, "T V"],
    columns: Columns,
    metadata: SamplingMetadata,
    context: Context,
    tree: Tree,
    forward_batch: ForwardBatch,
) -> Float[Array, "T V"]:
    owner = request_of_each_row(forward_batch)
    # The root is in the history. The drafts down to a node are not, and its siblings never count.
    is_draft = jnp.arange(forward_batch.mask.shape[2]) > 0
    drafts = jnp.where(forward_batch.pack(forward_batch.mask & is_draft), tree.tokens[owner], -1)
    lengths = forward_batch.pack(forward_batch.positions) + 1

    logits = _penalise(logits, columns, metadata, context=context, owner=owner, drafts=columns.of(drafts))
    logits = logits.at[_cells(logits, columns.of(metadata.bias_ids[owner]))].add(metadata.biases[owner], mode="drop")
    if metadata.processors:
        texts = _texts(context.history[owner], drafts=drafts, positions=forward_batch.positions[owner], lengths=lengths)
        for index, processor in enumerate(metadata.processors):
            processed = jax.vmap(processor)(logits, texts, lengths, metadata.processor_arguments[owner, index])
            logits = jnp.where(metadata.uses_processor[owner, index, None], processed.astype(jnp.float32), logits)
    logits = _mask_by_grammar(logits, columns, metadata, owner)
    logits, peak = _bar_early_stops(logits, columns, metadata, owner=owner, lengths=lengths)
    return logits.at[:, 0].add(jnp.where(jnp.isfinite(peak), 0, jnp.nan))


def _penalise(
    logits: Float[Array, "T V"],
    columns: Columns,
    metadata: SamplingMetadata,
    *,
    context: Context,
    owner: Int[Array, "T"],
    drafts: Int[Array, "T N"],
) -> Float[Array, "T V"]:
    penalties = metadata.penalties
    tally = penalties.tally(context.history, context.text_lengths, width=columns.width, column_of=columns.of)
    of_rows = Penalties(*(own[owner] for own in penalties))
    by_history = of_rows.apply(logits, tally[owner])
    if drafts.shape[1] == 1:
        return by_history

    # A row's drafts change few of its logits, so those are made apart and put in their places.
    ids = jnp.maximum(drafts, 0)
    in_drafts = (drafts[:, :, None] == drafts[:, None]).sum(-1)
    of_drafts = of_rows.apply(logits[_cells(logits, ids)], tally[owner[:, None], ids] + IN_OUTPUT * in_drafts)
    return by_history.at[_cells(logits, drafts)].set(of_drafts, mode="drop")


def _texts(
    history: Int[Array, "T context"],
    *,
    drafts: Int[Array, "T N"],
    positions: Int[Array, "T N"],
    lengths: Int[Array, "T"],
) -> Int[Array, "T context"]:
    """Each row's prompt, output and drafts, padded with -1."""
    rows, width = history.shape
    places = jnp.where(drafts >= 0, positions, width)
    texts = history.at[jnp.arange(rows)[:, None], places].set(drafts, mode="drop")
    return jnp.where(jnp.arange(width) < lengths[:, None], texts, -1)


def _mask_by_grammar(
    logits: Float[Array, "T V"], columns: Columns, metadata: SamplingMetadata, owner: Int[Array, "T"]
) -> Float[Array, "T V"]:
    assert metadata.grammar_masks is not None
    words = jnp.where(metadata.has_grammar[owner, None], metadata.grammar_masks, -1)
    bits = (words[..., None] >> jnp.arange(32)) & 1
    return jnp.where(columns.among(bits.reshape(len(logits), -1)) > 0, logits, -jnp.inf)


def _bar_early_stops(
    logits: Float[Array, "T V"],
    columns: Columns,
    metadata: SamplingMetadata,
    *,
    owner: Int[Array, "T"],
    lengths: Int[Array, "T"],
) -> tuple[Float[Array, "T V"], Float[Array, "T"]]:
    """Also returns each row's highest logit."""
    too_early = lengths < metadata.barred_until[owner]
    stops = _cells(logits, jnp.where(too_early[:, None], columns.of(metadata.barred_ids[owner]), -1))
    of_stops = logits.at[stops].get(mode="fill", fill_value=-jnp.inf)
    barred = logits.at[stops].set(-jnp.inf, mode="drop")
    peak = columns.max(barred.max(1))
    # A grammar that is complete allows only an end token, and wins over the minimum length.
    only_stops_left = peak == -jnp.inf
    barred = barred.at[stops].set(jnp.where(only_stops_left[:, None], of_stops, -jnp.inf), mode="drop")
    return barred, jnp.where(only_stops_left, columns.max(of_stops.max(1)), peak)


def _cells(logits: Float[Array, "T V"], ids: Int[Array, "T K"]) -> tuple[Array, Array]:
    """An index of each row's ids. Padding points past the row's end."""
    rows, vocab = logits.shape
    return jnp.arange(rows)[:, None], jnp.where(ids < 0, vocab, ids)
