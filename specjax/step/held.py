"""What one stage of a round leaves in the state for the next. Its sizes are fixed, so stages combine freely."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from specjax.drafters.base import Drafter
from specjax.drafters.tree import Tree
from specjax.layers.batch import ForwardBatch
from specjax.layers.cache import Cache, CacheConfig, Pending
from specjax.layers.stack import StackOutput
from specjax.models.decoder import Decoder
from specjax.rounding import cdiv


@dataclass(frozen=True, kw_only=True)
class StagedCacheConfig(CacheConfig):
    """A pool whose state also has room for a round that runs in stages."""

    tree_nodes: int  # in the widest tree
    node_rows: int  # the most nodes in a round
    mask_rows: int  # the most nodes whose logits are processed at once
    rejection: bool
    reply_tokens: int = 0  # in the ring of finished replies
    adapter_names: tuple[str, ...] = ()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class HeldPending:
    """What the layers of one kind know of each node until the commit."""

    arrays: Pending  # [layers, R, ...] in place of [B, M, ...]
    spec: PartitionSpec = field(metadata={"static": True})

    def specs(self) -> list[PartitionSpec]:
        return [self.spec] * len(jax.tree.leaves(self.arrays))


class Held(NamedTuple):
    """Requests are in the order of the round's batch. The nodes are packed into R rows, request by request."""

    trees: Tree  # [slots, N]
    first_rows: Int[Array, "slots"]  # the row of each root
    hidden: Float[Array, "R hidden"]  # leaving the target's last layer
    features: Float[Array, "R features"] | None  # None without taps: XLA crashes on an empty array that ranks share
    pending: tuple[HeldPending, ...]  # for each of the cache's states
    choices: Int[Array, "slots N"]  # the token after each node, for the requests that an earlier stage sampled
    grammar_masks: Int[Array, "rows words"]  # for the nodes whose logits are processed next

    def trees_of(self, requests: int, nodes: int) -> Tree:
        trees = self.trees
        return Tree(
            tokens=trees.tokens[:requests, :nodes],
            parents=trees.parents[:requests, :nodes],
            scores=trees.scores[:requests, :nodes],
            size=trees.size[:requests],
            logits=None if trees.logits is None else trees.logits[:requests, : nodes - 1],
        )

    def with_trees(self, trees: Tree) -> "Held":
        old = self.trees
        logits = old.logits
        if logits is not None and trees.logits is not None:  # a standalone draft may have the smaller vocabulary
            spare = [(0, 0), (0, 0), (0, logits.shape[2] - trees.logits.shape[2])]
            logits = _over_the_start(logits, jnp.pad(trees.logits, spare, constant_values=-jnp.inf))
        new = Tree(
            tokens=_over_the_start(old.tokens, trees.tokens),
            parents=_over_the_start(old.parents, trees.parents),
            scores=_over_the_start(old.scores, trees.scores),
            size=_over_the_start(old.size, trees.size),
            logits=logits,
        )
        return self._replace(trees=new)

    def with_nodes(self, output: StackOutput, features: Float[Array, "T features"], batch: ForwardBatch) -> "Held":
        """Keeps the target's pass over the trees of `batch`, whose nodes are the first of the pass's rows."""
        requests, nodes = batch.positions.shape
        rows = min(requests * nodes, len(features), len(self.hidden))
        first_rows = jnp.arange(requests) * nodes if batch.packing is None else batch.packing.rows[:, 0]

        def keep(old: Array, *layers: Array) -> Array:
            return _over_the_start(old, jax.vmap(batch.pack)(jnp.stack(layers))[:, :rows])

        by_kind = zip(self.pending, output.cache.by_kind(output.pending), strict=True)
        return self._replace(
            first_rows=_over_the_start(self.first_rows, first_rows),
            hidden=_over_the_start(self.hidden, output.streams[-1][:rows]),
            features=None if self.features is None else _over_the_start(self.features, features[:rows]),
            pending=tuple(
                dataclasses.replace(old, arrays=jax.tree.map(keep, old.arrays, *new)) for old, new in by_kind
            ),
        )

    def with_choices(self, choices: Int[Array, "B N"]) -> "Held":
        return self._replace(choices=_over_the_start(self.choices, choices))

    def pending_of(self, batch: ForwardBatch, rows: int) -> list[Pending]:
        """For `Cache.commit_stacked`, of trees that fill so many rows."""
        return [jax.tree.map(lambda x: jax.vmap(batch.unpack)(x[:, :rows]), kind.arrays) for kind in self.pending]


def mask_words(vocab: int) -> int:
    """The int32 words of a grammar's mask, which has a bit for each token."""
    return cdiv(vocab, 32)


def init_held(target: Decoder, drafter: Drafter, cache: Cache, pool: StagedCacheConfig) -> Held:
    vocab = target.config.vocab_size
    hidden = target.config.hidden_size
    dtype = target.stack.dtype
    draft_vocab = vocab if drafter.ids is None else len(drafter.ids)
    grid = (pool.slots, pool.tree_nodes)
    trees = Tree(
        tokens=jnp.zeros(grid, jnp.int32),
        parents=jnp.zeros(grid, jnp.int32),
        scores=jnp.zeros(grid, jnp.float32),
        size=jnp.zeros(pool.slots, jnp.int32),
        logits=jnp.zeros((pool.slots, pool.tree_nodes - 1, draft_vocab), jnp.float32) if pool.rejection else None,
    )
    by_kind = zip(cache.states, cache.by_kind(target.stack.empty_pending(1, pool.node_rows)), strict=True)
    return Held(
        trees=trees,
        first_rows=jnp.zeros(pool.slots, jnp.int32),
        hidden=jnp.zeros((pool.node_rows, hidden), dtype),
        features=jnp.zeros((pool.node_rows, len(drafter.taps) * hidden), dtype) if drafter.taps else None,
        pending=tuple(HeldPending(arrays=_stacked(layers), spec=state.pending_spec()) for state, layers in by_kind),
        choices=jnp.zeros(grid, jnp.int32),
        grammar_masks=jnp.zeros((pool.mask_rows, mask_words(vocab)), jnp.int32),
    )


def _stacked(layers: Sequence[Pending]) -> Pending:
    return jax.tree.map(lambda first: jnp.zeros((len(layers), *first.shape[1:]), first.dtype), layers[0])


def _over_the_start(old: Array, new: Array) -> Array:
    """Not by `.at`: over a whole array that takes an empty index, on which XLA crashes if ranks share the program."""
    return jax.lax.dynamic_update_slice(old, new.astype(old.dtype), [0] * old.ndim)
