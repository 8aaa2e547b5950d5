"""A round in stages, which hand their results on in `State.held`:

    draft_trees -> forward_trees or forward_mixed -> process_nodes, if needed -> sample_held, and the commit

So the host can read the trees, and build their grammars' masks, while the target runs. And only the forward stage holds
the target's layers, so the ways to run a round add up where whole programs would multiply.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specjax.drafters.base import Context
from specjax.drafters.penalties import Penalties
from specjax.drafters.tree import Shape, Tree
from specjax.layers.batch import ForwardBatch, Packing, join_rows
from specjax.sampling.accept import sample, sample_nodes, sample_processed_nodes
from specjax.sampling.logprobs import Logprobs
from specjax.sampling.metadata import SamplingMetadata
from specjax.step.given import GivenTokens, with_given_tokens
from specjax.step.held import Held
from specjax.step.multimodal import images_among
from specjax.step.prefill import batch_of_chunk, last_of_each_tile, take_in_chunk
from specjax.step.propose import propose_trees
from specjax.step.state import Batch, Chunk, Pair, Round, State, context_of
from specjax.step.verify import SampledTree, batch_of_trees, packing_of, trim_trees


class ProcessedRequests(NamedTuple):
    """Some of a round's requests. Their nodes get rows of logits of their own, in order."""

    batch: Batch
    metadata: SamplingMetadata
    places: Int[Array, "P"]  # in the round's batch
    sizes: Int[Array, "P"]  # how many of each tree's nodes count, at most; 0 for padding


def draft_trees(
    pair: Pair,
    state: State,
    batch: Batch,
    *,
    wanted: Bool[Array, "B"],
    given: GivenTokens | None,
    penalties: Penalties | None,
    shape: Shape,
    nodes: int,
    steps: int,
    rejection: bool,
) -> tuple[State, Tree]:
    """Holds a tree for each request, which is the root alone unless drafts are `wanted`.

    `nodes` and `steps` are the shape's, or more to make room for given tokens.
    """
    context = context_of(state, batch, rejection)
    drafting = batch._replace(slots=jnp.where(wanted, batch.slots, -1))
    state, tree = propose_trees(pair, state, drafting, shape=shape, rejection=rejection, penalties=penalties)
    if given is not None:
        tree = with_given_tokens(tree, given, context, nodes=nodes, steps=steps)
    tree = tree._replace(size=jnp.where(wanted, tree.size, 1))
    return state._replace(held=_held(state).with_trees(tree)), tree


def forward_trees(pair: Pair, state: State, batch: Batch, *, nodes: int, budget: int) -> State:
    """Trims the held trees to `budget` nodes in all, and runs the target over them."""
    context = context_of(state, batch, rejection=False)
    tree = trim_trees(_drafted(state, context, nodes, max_sizes=nodes), state, context, budget)
    trees = batch_of_trees(tree, batch, context, packing_of(tree, budget))
    output = pair.target(tree.tokens, trees, state.cache)
    features = pair.target.features(output, pair.drafter.taps)
    return state._replace(held=_held(state).with_trees(tree).with_nodes(output, features, trees))


def forward_mixed(
    pair: Pair, state: State, batch: Batch, chunk: Chunk, *, widths: Int[Array, "B"], nodes: int, rows: int
) -> tuple[State, Round]:
    """One pass of the target over the held trees and a chunk of other requests' prompts. Returns what that emitted.

    Each tree takes `widths` of the `rows`, which is at most `nodes`, and the chunk's tokens follow without a gap.
    If the trees are roots alone, their choices are held too, so that the head is read only once.
    """
    context = context_of(state, batch, rejection=False)
    tree = trim_trees(_drafted(state, context, nodes, max_sizes=widths), state, context, budget=None)
    trees = batch_of_trees(tree, batch, context, Packing.of_prefixes(widths, nodes, rows))
    tile_packing = Packing.of_prefixes(chunk.counts, chunk.tokens.shape[1], rows, first=widths.sum())
    tiles = batch_of_chunk(chunk).replace(packing=tile_packing)

    both = ForwardBatch.joined(tiles, trees)
    tokens = join_rows(both.parts, [tiles.pack(chunk.tokens), trees.pack(tree.tokens)])
    target_images, drafter_images = images_among(pair, state, tiles)
    target_images = jax.tree.map(lambda grid: both.unpack(tiles.pack(grid)), target_images)
    output = pair.target(both.unpack(tokens), both, state.cache, image_embeddings=target_images)

    features = pair.target.features(output, pair.drafter.taps)
    held = _held(state).with_trees(tree).with_nodes(output, features, trees)
    drawn = None
    if nodes == 1:
        hidden = output.streams[-1]
        of_roots = (trees.unpack(hidden)[:, 0], batch.sampling, context.lengths + 1)
        of_tiles = (last_of_each_tile(hidden, chunk, tiles), chunk.batch.sampling, chunk.starts + chunk.counts)
        last, sampling, positions = jax.tree.map(lambda *parts: jnp.concatenate(parts), of_roots, of_tiles)
        sampled = sample(pair.target.logits(last), sampling, positions, backend=context.backend)
        choices, drawn = jnp.split(sampled, [len(widths)])
        held = held.with_choices(choices[:, None])
    state = state._replace(held=held)
    return take_in_chunk(
        pair, state, chunk, forward_batch=tiles, output=output, drafter_images=drafter_images, drawn=drawn
    )


def process_nodes(
    pair: Pair, state: State, requests: ProcessedRequests, *, rows: int, rejection: bool, hidden_states: bool = False
) -> tuple[State, Logprobs]:
    """Holds these requests' choices, drawn from processed logits. Returns the logprobs of each of the `rows`."""
    held = _held(state)
    context = context_of(state, requests.batch, rejection)
    tree = jax.tree.map(lambda part: part[requests.places], held.trees)
    nodes = tree.tokens.shape[1]
    tree = tree._replace(size=jnp.minimum(tree.size, requests.sizes))
    trees = batch_of_trees(tree, requests.batch, context, Packing.of_prefixes(requests.sizes, nodes, rows))

    held_rows = trees.pack(held.first_rows[requests.places, None] + jnp.arange(nodes))
    hidden = held.hidden.take(held_rows, 0, mode="clip")
    logits = pair.target.logits(hidden)
    metadata = dataclasses.replace(requests.metadata, grammar_masks=held.grammar_masks[:rows])
    choices, logprobs = sample_processed_nodes(
        logits, tree, metadata, context=context, forward_batch=trees, draft_ids=pair.drafter.ids
    )
    if hidden_states:
        logprobs = logprobs._replace(hidden=pair.target.norm(hidden))
    places = jnp.where(requests.sizes > 0, requests.places, len(held.choices))
    return state._replace(held=held._replace(choices=held.choices.at[places].set(choices, mode="drop"))), logprobs


def sample_held(
    pair: Pair,
    state: State,
    batch: Batch,
    *,
    max_sizes: Int[Array, "B"],
    is_processed: Bool[Array, "B"] | None,
    nodes: int,
    budget: int,
    rejection: bool,
) -> SampledTree:
    """The held trees, cut to `max_sizes`, with the token after each node. A request cut to 0 sits the round out.

    `is_processed` marks the requests whose choices are held already. None marks all, and spares the target's head.
    """
    held = _held(state)
    requests = len(batch.slots)
    context = context_of(state, batch, rejection)
    tree = held.trees_of(requests, nodes)
    trees = batch_of_trees(tree, batch, context, packing_of(tree, budget))
    tree = tree._replace(size=jnp.minimum(tree.size, max_sizes))
    processed = held.choices[:requests, :nodes]

    def sample_the_others() -> Array:
        assert is_processed is not None
        logits = pair.target.logits(held.hidden[:budget])
        plain = sample_nodes(logits, tree, context=context, forward_batch=trees, draft_ids=pair.drafter.ids)
        return jnp.where(is_processed[:, None], processed, plain)

    if is_processed is None:
        choices = processed
    elif context.backend == "reference":
        choices = jax.lax.cond((is_processed | (tree.size == 0)).all(), lambda: processed, sample_the_others)
    else:  # for a GPU the host takes the branch, and so would wait for the whole forward pass
        choices = sample_the_others()
    return SampledTree(
        tree=tree,
        choices=choices,
        context=context,
        forward_batch=trees,
        features=held.hidden[:budget, :0] if held.features is None else held.features[:budget],
        commit=functools.partial(state.cache.commit_stacked, held.pending_of(trees, budget)),
    )


def _held(state: State) -> Held:
    assert state.held
    return state.held


def _drafted(state: State, context: Context, nodes: int, *, max_sizes: int | Int[Array, "B"]) -> Tree:
    """The held trees. A plain round drafts none, so what lies past `max_sizes` may be another request's."""
    held = _held(state).trees_of(len(context.root), nodes)
    size = jnp.clip(held.size, 1, max_sizes)
    is_own = jnp.arange(nodes) < size[:, None]
    tokens = jnp.where(is_own, held.tokens, 0).at[:, 0].set(context.root)
    return Tree(tokens=tokens, parents=jnp.where(is_own, held.parents, 0), scores=held.scores, size=size)
