"""The rules that say which token the target emits at each node. The walk down the tree is the same for all."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from kernels_pallas import mesh
from kernels_pallas.accept import choose, cutoffs, uniform
from kernels_pallas.backend import Backend
from specjax.drafters.base import Context
from specjax.drafters.tree import Tree
from specjax.layers.batch import ForwardBatch
from specjax.noise import Sampling
from specjax.sampling.logits_processors import process_logits
from specjax.sampling.logprobs import Logprobs, node_logprobs
from specjax.sampling.metadata import SamplingMetadata
from specjax.sampling.own_rule import by_rule

_NO_LOGITS = "rejection sampling needs a chain that carries its draft logits"


def sample_nodes(
    logits: Float[Array, "T V"],
    tree: Tree,
    *,
    context: Context,
    forward_batch: ForwardBatch,
    draft_ids: Int[Array, "Vd"] | None,
) -> Int[Array, "B N"]:
    """The target's token after each node."""
    choose_all = _on_whole_logits(_choices) if _needs_whole_rows(context, tree) else _choices
    return choose_all(logits, tree, context, forward_batch, draft_ids)


def sample_processed_nodes(
    raw: Float[Array, "T V"],
    tree: Tree,
    metadata: SamplingMetadata,
    *,
    context: Context,
    forward_batch: ForwardBatch,
    draft_ids: Int[Array, "Vd"] | None,
) -> tuple[Int[Array, "B N"], Logprobs]:
    """The token after each node, drawn from processed logits, and the logprobs of each of the T rows."""

    def run(
        raw: Array,
        tree: Tree,
        metadata: SamplingMetadata,
        context: Context,
        forward_batch: ForwardBatch,
        draft_ids: Array | None,
    ) -> tuple[Array, Logprobs]:
        logits = process_logits(raw, metadata, context=context, tree=tree, forward_batch=forward_batch)
        choices = _choices(logits, tree, context, forward_batch, draft_ids)
        return choices, node_logprobs(
            choices, metadata, raw=raw, processed=logits, context=context, forward_batch=forward_batch
        )

    needs_whole_rows = metadata.processors or _needs_whole_rows(context, tree)
    run_all = _on_whole_logits(run) if needs_whole_rows else run
    return run_all(raw, tree, metadata, context, forward_batch, draft_ids)


def _needs_whole_rows(context: Context, tree: Tree) -> bool:
    return context.accept is not None or _is_rejecting(context, tree)


def _is_rejecting(context: Context, tree: Tree) -> bool:
    return context.rejection and tree.tokens.shape[1] > 1


def _choices(
    logits: Float[Array, "T V"],
    tree: Tree,
    context: Context,
    forward_batch: ForwardBatch,
    draft_ids: Int[Array, "Vd"] | None,
) -> Int[Array, "B N"]:
    if context.accept is not None:
        draft_logits = _draft_logits(tree, draft_ids, logits.shape[1]) if _is_rejecting(context, tree) else None
        return by_rule(_filtered(logits, context, forward_batch), tree, context=context, draft_logits=draft_logits)
    if _is_rejecting(context, tree):
        return by_rejection(logits, tree, context=context, forward_batch=forward_batch, draft_ids=draft_ids)
    return by_shared_noise(logits, context, forward_batch)


def _on_whole_logits(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs it on each device of a rank alike, which gathers the logits."""
    return mesh.on_shards(function, PartitionSpec(), PartitionSpec())


def sample(
    logits: Float[Array, "T V"], sampling: Sampling, positions: Int[Array, "T"], *, backend: Backend
) -> Int[Array, "T"]:
    """The token at each position: a function of the logits, the options, the seed and the position alone."""
    keys = sampling.keys(positions[:, None])[:, 0]
    return choose(logits, sampling.temperature, _cutoffs(logits, sampling, backend), keys, backend=backend)


def _cutoffs(logits: Float[Array, "T V"], sampling: Sampling, backend: Backend) -> Float[Array, "T"]:
    """The lowest logit that top-k, top-p and min-p leave in each row."""
    return cutoffs(logits, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, backend=backend)


def _for_each_row(sampling: Sampling, forward_batch: ForwardBatch) -> Sampling:
    nodes = forward_batch.positions.shape[1]
    return jax.tree.map(lambda option: forward_batch.pack(jnp.repeat(option[:, None], nodes, 1)), sampling)


def _filtered(logits: Float[Array, "T V"], context: Context, forward_batch: ForwardBatch) -> Float[Array, "B N V"]:
    """With -inf for the tokens that top-k, top-p and min-p remove."""
    cutoff = _cutoffs(logits, _for_each_row(context.sampling, forward_batch), context.backend)
    return forward_batch.unpack(jnp.where(logits < cutoff[:, None], -jnp.inf, logits))


def _draft_logits(chain: Tree, draft_ids: Int[Array, "Vd"] | None, vocab: int) -> Float[Array, "B S V"]:
    """Under the target's ids."""
    if chain.logits is None:
        raise ValueError(_NO_LOGITS)
    if draft_ids is None:  # not by `.at`, which over a whole array crashes XLA if ranks share the program
        return jnp.pad(chain.logits, [(0, 0), (0, 0), (0, vocab - chain.logits.shape[2])], constant_values=-jnp.inf)
    return jnp.full((*chain.logits.shape[:2], vocab), -jnp.inf).at[..., draft_ids].set(chain.logits)


def by_shared_noise(logits: Float[Array, "T V"], context: Context, forward_batch: ForwardBatch) -> Int[Array, "B N"]:
    """Each node draws the token that plain decoding would draw there, so the tree cannot change the text."""
    sampling = _for_each_row(context.sampling, forward_batch)
    positions = forward_batch.pack(forward_batch.positions) + 1
    return forward_batch.unpack(sample(logits, sampling, positions, backend=context.backend))


def by_rejection(
    logits: Float[Array, "T V"],
    chain: Tree,
    *,
    context: Context,
    forward_batch: ForwardBatch,
    draft_ids: Int[Array, "Vd"] | None,
) -> Int[Array, "B N"]:
    """Keeps a sampled draft with probability min(1, p / q), and else draws from max(p - q, 0).

    A node whose child was trimmed, or that has none, draws from p. Greedy requests take the argmax.
    """
    if chain.logits is None:
        raise ValueError(_NO_LOGITS)
    batch, nodes = chain.tokens.shape
    vocab = logits.shape[1]
    logits = _filtered(logits, context, forward_batch)
    sampled = context.sampling.temperature[:, None, None] > 0
    temperature = jnp.where(sampled, context.sampling.temperature[:, None, None], 1)

    target_probs = jax.nn.softmax(logits / temperature)
    draft_probs = jax.nn.softmax(chain.logits / temperature)
    columns = slice(draft_probs.shape[-1]) if draft_ids is None else draft_ids
    draft_probs = jnp.zeros_like(target_probs).at[:, :-1, columns].set(draft_probs)
    depth = jnp.arange(1, nodes + 1)[None]
    has_child = (depth < chain.size[:, None])[..., None]
    child = jnp.roll(chain.tokens, -1, 1)[..., None]

    # Streams 3d, 3d + 1 and 3d + 2 of the root's position draw the draft at depth d, test it and replace it.
    test_keys = context.sampling.keys(context.lengths[:, None], 3 * depth + 1)
    redraw_keys = context.sampling.keys(context.lengths[:, None], 3 * depth + 2)
    target_prob = jnp.take_along_axis(target_probs, child, 2, mode="clip")
    draft_prob = jnp.take_along_axis(draft_probs, child, 2, mode="clip")
    luck = uniform(test_keys[..., :1], test_keys[..., 1:], jnp.int32(0))
    kept = sampled & has_child & (luck * draft_prob < target_prob)

    residual = jnp.maximum(target_probs - draft_probs, 0)
    residual = jnp.where(has_child & (residual.sum(-1, keepdims=True) > 0), residual, target_probs)
    redraw_logits = jnp.where(sampled, jnp.log(residual), logits).reshape(-1, vocab)
    redraw_temperature = jnp.where(sampled.reshape(batch), jnp.float32(1), 0).repeat(nodes)
    no_cutoff = jnp.full(batch * nodes, -jnp.inf, jnp.float32)
    redrawn = choose(redraw_logits, redraw_temperature, no_cutoff, redraw_keys.reshape(-1, 2), backend=context.backend)
    return jnp.where(kept[..., 0], child[..., 0], redrawn.reshape(batch, nodes))
