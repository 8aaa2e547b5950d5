"""The three stages of verifying a batch of trees: `forward_tree`, `walk_tree` and `commit_path`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.accept import walk
from specjax.drafters.base import Context, Run
from specjax.drafters.tree import Tree
from specjax.layers.batch import ForwardBatch, Packing
from specjax.layers.cache import Accepted, Cache
from specjax.layers.stack import StackOutput
from specjax.sampling import own_rule
from specjax.sampling.accept import sample_nodes
from specjax.step import planner
from specjax.step.state import Batch, Pair, Round, State, context_of, emit


class SampledTree(NamedTuple):
    """Trees that the target has run over. Nothing has been written yet."""

    tree: Tree  # as trimmed
    choices: Int[Array, "B N"]  # the target's token after each node
    context: Context
    forward_batch: ForwardBatch
    features: Float[Array, "T features"]  # the target's, for the drafter
    commit: Callable[[Accepted], Cache]  # writes some of the nodes to the target's cache
    # These two are not kept between the stages of a round.
    output: StackOutput | None = None
    logits: Float[Array, "T V"] | None = None


class Path(NamedTuple):
    """The nodes that the target agreed with, from the root down."""

    nodes: Int[Array, "B Q"]
    length: Int[Array, "B"]  # counting the root


def forward_tree(
    pair: Pair, state: State, batch: Batch, *, tree: Tree, budget: int | None, rejection: bool
) -> SampledTree:
    """Trims the trees to `budget` nodes in all, runs the target over them, and samples after each node."""
    target = pair.target
    context = context_of(state, batch, rejection)
    tree = trim_trees(tree, state, context, budget)
    forward_batch = batch_of_trees(tree, batch, context, packing_of(tree, budget))
    output = target(tree.tokens, forward_batch, state.cache)
    logits = target.logits(output.streams[-1])
    return SampledTree(
        tree=tree,
        choices=sample_nodes(logits, tree, context=context, forward_batch=forward_batch, draft_ids=pair.drafter.ids),
        context=context,
        forward_batch=forward_batch,
        features=target.features(output, pair.drafter.taps),
        commit=functools.partial(state.cache.commit, output.pending),
        output=output,
        logits=logits,
    )


def trim_trees(tree: Tree, state: State, context: Context, budget: int | None) -> Tree:
    """The live requests' trees, with at most `budget` nodes in all."""
    requests, nodes = tree.tokens.shape
    tree = tree._replace(size=jnp.where(context.live, tree.size, 0))
    if budget is None or budget >= requests * nodes:
        return tree
    if budget < requests:
        raise ValueError(f"a budget of {budget} nodes leaves no room for the roots of {requests} requests")
    return tree._replace(size=planner.trim(tree, state.record[context.slots], budget))


def packing_of(trimmed: Tree, budget: int | None) -> Packing | None:
    """None if the budget holds the whole grid."""
    if budget is None or budget >= trimmed.tokens.size:
        return None
    return Packing.of_prefixes(trimmed.size, trimmed.tokens.shape[1], budget)


def batch_of_trees(tree: Tree, batch: Batch, context: Context, packing: Packing | None) -> ForwardBatch:
    ancestors = tree.ancestors()
    positions = context.lengths[:, None] + ancestors.sum(-1) - 1
    return ForwardBatch(
        positions=positions,
        key_positions=positions,
        mask=ancestors,
        page_table=batch.page_table,
        lengths=context.lengths,
        packing=packing,
        images=batch.images,
        window_table=batch.window_table,
        adapters=batch.adapters,
    )


def walk_tree(sampled: SampledTree, steps: int | None) -> Path:
    """Goes down from the root for as long as a child holds the target's choice. `steps` bounds the trees' depth."""
    tree = sampled.tree
    if sampled.context.accept is None:
        nodes, length = walk(sampled.choices, tree.tokens, tree.parents, tree.size, backend=sampled.context.backend)
    else:
        nodes, length = own_rule.path_of(sampled.choices, tree.size)
    return Path(nodes if steps is None else nodes[:, : steps + 1], length)


def commit_path(pair: Pair, state: State, batch: Batch, *, sampled: SampledTree, path: Path) -> tuple[State, Round]:
    """Emits the choices along the path, writes its nodes to the cache, and shows them to the drafter."""
    tree = sampled.tree
    context = sampled.context
    num_nodes = tree.tokens.shape[1]
    longest_run = path.nodes.shape[1]

    def along_path(values: Array) -> Array:
        """[B, N, ...] to [B, Q, ...]."""
        return jnp.take_along_axis(values, jnp.expand_dims(path.nodes, range(2, values.ndim)), 1, mode="clip")

    tokens = along_path(sampled.choices)
    counts = jnp.minimum(path.length, longest_run)
    state, counts = emit(state, batch, roots=context.lengths, tokens=tokens, counts=counts)
    is_emitted = jnp.arange(longest_run) < counts[:, None]
    on_path = ((path.nodes[..., None] == jnp.arange(num_nodes)) & is_emitted[..., None]).any(1)

    committed = Run(
        tokens=along_path(tree.tokens),
        features=along_path(sampled.forward_batch.unpack(sampled.features)),
        starts=context.lengths,
        counts=counts,
        slots=context.slots,
        page_table=batch.page_table,
        prefill=False,
        history=state.history[context.slots],
        images=batch.images,
    )
    kept = jnp.where(on_path, sampled.forward_batch.positions, -1)
    state = state._replace(
        cache=sampled.commit(Accepted(kept, batch.page_table, batch.window_table)),
        draft=pair.drafter.observe(state.draft, committed),
    )
    if num_nodes > 1:
        record = planner.remember(state.record[context.slots], tree, on_path)
        live_slots = jnp.where(context.live, batch.slots, len(state.record))
        state = state._replace(record=state.record.at[live_slots].set(record, mode="drop"))
    return state, Round(
        tokens=tokens,
        counts=counts,
        accepted=jnp.maximum(path.length - 1, 0),
        verified=tree.size,
        path=path.nodes,
    )
