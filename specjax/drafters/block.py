"""DFlash, JetSpec and DSpark: one pass over a block of masks drafts every position.

The draft's cache holds projections of the target's features. DSpark then corrects each position's logits
for the token before it, and estimates how likely each draft is to be accepted. JetSpec's slots see only
earlier ones. `dflash2.py` and `domino.py` build on this module.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from kernels_pallas.backend import GPU_BACKENDS
from kernels_pallas.linear import split_heads
from specjax.drafters.base import Candidates, Context, Drafter, Run
from specjax.drafters.batches import batch_from_root, batch_of_run
from specjax.drafters.grow import Frontier, exact_width, from_positions, grow
from specjax.drafters.head import Head, load_embedding
from specjax.drafters.tree import Shape, Tree
from specjax.errors import ConfigError
from specjax.layers.attention import Attention
from specjax.layers.batch import ForwardBatch
from specjax.layers.cache import Accepted, Cache, CacheConfig
from specjax.layers.embedding import Embedding
from specjax.layers.kv_cache import KV
from specjax.layers.linear import Linear
from specjax.layers.norm import RMSNorm
from specjax.layers.stack import Stack
from specjax.models.config import ModelConfig
from specjax.models.decoder import Decoder
from specjax.weights.refill import Deriving
from specjax.weights.sharding import FEATURES, VOCAB, whole
from specjax.weights.source import Weights
from specjax.weights.weight import Weight

# From W nodes' memories, their tokens, the hidden row of their children and the nodes' depth,
# to the next memories and a term for the children's logits.
Correction = Callable[
    [Float[Array, "B W memory"], Int[Array, "B W"], Float[Array, "B W hidden"], int | Int[Array, ""]],
    tuple[Float[Array, "B W memory"], Float[Array, "B W Vd"]],
]


@dataclass(frozen=True, kw_only=True)
class BlockLayout:
    """What `block_layouts` reads from a checkpoint."""

    config: ModelConfig
    taps: tuple[int, ...]
    draft_vocab: int
    mask_token: int
    drafts: int
    from_root: bool  # whether the root's own slot predicts the first draft, or the first mask does
    causal_head: bool = False  # JetSpec's
    scales_embedding: bool = False  # whether a table that it borrows comes with the target's scale, as Gemma's has one
    logit_softcap: float | None = None
    markov_rank: int = 0
    markov_type: str = "vanilla"
    confidence: bool = False
    confidence_with_markov: bool = False
    confidence_temperatures: tuple[float, ...] = ()  # one a draft; none means 1

    @property
    def method(self) -> str:
        if self.markov_rank or self.confidence:
            return "DSPARK"
        return "JETSPEC" if self.causal_head else "DFLASH"

    @property
    def temperatures(self) -> Float[np.ndarray, "drafts"]:
        return np.array(self.confidence_temperatures or [1] * self.drafts, np.float32)

    @property
    def slots(self) -> int:
        """The tokens of a block: the root, and then masks."""
        return self.drafts if self.from_root else self.drafts + 1


class Markov(nnx.Module):
    """A low-rank term that makes a position's logits depend on the token before it."""

    def __init__(self, weights: Weights, layout: BlockLayout):
        self.kind = layout.markov_type
        rank = layout.markov_rank
        hidden = layout.config.hidden_size
        self.embed = Embedding(weights, "markov_head.markov_w1", vocab_size=layout.config.vocab_size, width=rank)
        self.out = Linear.load(weights, "markov_head.markov_w2", inputs=rank, outputs=layout.draft_vocab, split=VOCAB)
        self.mix: Any = nnx.data(None)
        if self.kind == "gated":
            self.mix = Linear.load(weights, "markov_head.gate_proj", inputs=hidden + rank, outputs=rank, bias=True)
        elif self.kind == "rnn":
            inputs = hidden + 2 * rank
            self.mix = Linear.load(weights, "markov_head.joint_proj", inputs=inputs, outputs=3 * rank, bias=True)

    def __call__(
        self, memory: Float[Array, "B W rank"], previous: Float[Array, "B W rank"], hidden: Float[Array, "B W hidden"]
    ) -> tuple[Float[Array, "B W rank"], Float[Array, "B W Vd"]]:
        """The memory for the next position, and the term for this one. `previous` is the embedded token."""
        code = previous
        if self.kind == "gated":
            code = jax.nn.sigmoid(self.mix(jnp.concatenate([hidden, previous], -1))) * previous
        elif self.kind == "rnn":
            gate, update, code = jnp.split(self.mix(jnp.concatenate([memory, previous, hidden], -1)), 3, -1)
            keep = jax.nn.sigmoid(gate)
            memory = keep * memory + (1 - keep) * jnp.tanh(update)
            code = jnp.tanh(code)
        return memory, self.out(code, dtype=jnp.float32)


class BlockDrafter(Drafter, Deriving):
    has_logits = True
    state_in_pages = True

    def __init__(self, weights: Weights, layout: BlockLayout, target: Decoder):
        # The temperatures are kept as an array below, so that an update can replace them.
        self.layout = replace(layout, confidence_temperatures=())
        self.name = layout.method
        self.taps = layout.taps
        config = layout.config
        hidden = config.hidden_size
        self.embed = load_embedding(weights, target, hidden)
        is_scaled = layout.scales_embedding and self.embed is target.embed
        self.embedding_scale = target.config.embedding_scale if is_scaled else 1
        taps_width = len(layout.taps) * target.config.hidden_size
        self.fc = Linear.load(weights, "fc", inputs=taps_width, outputs=hidden, split=FEATURES)
        self.feature_norm = RMSNorm(weights, "hidden_norm", width=hidden, eps=config.norm_eps)
        self.stack = Stack(weights, {f"layers.{number}": layer for number, layer in enumerate(config.layer_configs)})
        self.refresh()
        self.norm = RMSNorm(weights, "norm", width=hidden, eps=config.norm_eps)
        self.head = Head.load(weights, target, hidden=hidden, size=layout.draft_vocab)
        self.head.softcap = layout.logit_softcap
        self.markov: Any = nnx.data(Markov(weights, layout) if layout.markov_rank else None)
        self.confidence: Any = nnx.data(None)
        self.confidence_temperatures: Any = nnx.data(None)
        if layout.confidence:
            inputs = hidden + layout.markov_rank if layout.confidence_with_markov else hidden
            self.confidence = Linear.load(weights, "confidence_head.proj", inputs=inputs, outputs=1, bias=True)
            self.confidence_temperatures = Weight(whole(jnp.asarray(layout.temperatures)))

    def refresh(self) -> None:
        """Every round feeds the cache, a plain one too. A copy of all layers' K/V weights makes that one product."""
        first = self._attentions[0]
        queries = first.config.num_heads * first.kv_shape.head_dim
        self.context_kv = Linear.join_tails([attention.qkv for attention in self._attentions], queries)

    @property
    def _attentions(self) -> list[Attention]:
        return [cast(Attention, layer.mixer) for layer in self.stack.layers]

    @property
    def ids(self) -> Int[Array, "Vd"] | None:
        return self.head.ids

    def shapes(self) -> tuple[Shape, ...]:
        drafts = self.layout.drafts
        shorter = (Shape.chain(steps) for steps in (3, 1) if steps < drafts)
        return (Shape(steps=drafts, topk=8, nodes=32), Shape.chain(drafts), *shorter)

    def pin(self, steps: int | None, topk: int | None, nodes: int | None) -> Shape:
        if (steps or 0) > self.layout.drafts:
            raise ConfigError(f"speculative_num_steps is {steps}, but a block holds {self.layout.drafts} drafts")
        # SGLang's launch lines say 1 step, for the one pass that drafts the whole block.
        return super().pin(self.layout.drafts if steps in (None, 1) else steps, topk, nodes)

    def init(self, pool: CacheConfig) -> Cache:
        return self.stack.init_cache(pool)

    def observe(self, state: Cache, run: Run) -> Cache:
        batch = batch_of_run(run)
        return state.commit(self.context(run.features, batch), Accepted(batch.stored_positions, run.page_table))

    def context(self, taps: Float[Array, "B Q features"], batch: ForwardBatch) -> list[KV]:
        """Each layer's keys and values for the target's features."""
        attentions = self._attentions
        eps = self.layout.config.norm_eps

        def local(joined: Linear, x: Array, norm: RMSNorm, rope: Array, key_gains: Array) -> list[KV]:
            by_layer = jnp.split(joined.local(x, norm), len(attentions), axis=1)
            split = functools.partial(split_heads, rope=rope, heads=0, eps=eps, backend=joined.backend)
            parts = (split(columns, head_gains=(gain, gain)) for columns, gain in zip(by_layer, key_gains, strict=True))
            return [(keys, values) for _, keys, values in parts]

        rope = batch.rope_table(attentions[0].rope)
        key_gains = jnp.stack([attention.head_gains[1][...] for attention in attentions])
        kv = self.context_kv.by_columns(local, self.fc(batch.pack(taps)), self.feature_norm, rope, key_gains)
        return jax.tree.map(batch.unpack, kv)

    def propose(self, state: Cache, context: Context, shape: Shape) -> tuple[Tree, Cache]:
        if shape.steps > self.layout.drafts:
            raise ValueError(f"a block holds {self.layout.drafts} drafts, too few for a {shape}")
        hidden = self._block(state, context)[:, : shape.steps]
        tree = self._tree(context, shape, hidden)
        if self.confidence is not None and shape.topk == 1:
            tree = self._with_confidence(tree, hidden)
        return tree, state

    def _tree(self, context: Context, shape: Shape, hidden: Float[Array, "B S hidden"]) -> Tree:
        if self.markov is None:
            return from_positions(context, shape, logits=self.head(hidden), ids=self.ids)

        def correct(memory: Array, tokens: Array, row: Array, _: int | Array) -> tuple[Array, Array]:
            return self.markov(memory, self.markov.embed(tokens), row)

        return self._in_order(context, shape, hidden, correct=correct, memory_width=self.layout.markov_rank)

    def odds(self, hidden: Float[Array, "*T hidden"], previous: Int[Array, "*T"]) -> Float[Array, "*T"]:
        """The confidence head's logits, before calibration. `previous` is the token before each draft."""
        if self.layout.confidence_with_markov:
            hidden = jnp.concatenate([hidden, self.markov.embed(previous)], -1)
        return self.confidence(hidden, dtype=jnp.float32)[..., 0]

    def block_inputs(self, roots: Int[Array, "B"]) -> Float[Array, "T hidden"]:
        """The embeddings of each request's block."""
        tokens = jnp.where(jnp.arange(self.layout.slots) == 0, roots[:, None], self.layout.mask_token)
        return self.embedded(tokens.reshape(-1))

    def embedded(self, tokens: Int[Array, "*T"]) -> Float[Array, "*T hidden"]:
        return self.embed.scaled(tokens, self.embedding_scale)

    def block_outputs(self, stream: Float[Array, "T hidden"]) -> Float[Array, "B drafts hidden"]:
        """The hidden row of each draft, given the stream that leaves the layers."""
        return self.norm(stream).reshape(-1, self.layout.slots, stream.shape[-1])[:, -self.layout.drafts :]

    def _block(self, cache: Cache, context: Context) -> Float[Array, "B drafts hidden"]:
        """All slots run, as each sees the others."""
        batch = batch_from_root(context, width=self.layout.slots)
        batch = batch.replace(mask=jnp.ones_like(batch.mask))
        return self.block_outputs(self._layers(self.block_inputs(context.root), batch, cache))

    def _layers(self, x: Float[Array, "T hidden"], batch: ForwardBatch, cache: Cache) -> Float[Array, "T hidden"]:
        return self.stack(x, batch, cache).streams[-1]

    def _in_order(
        self,
        context: Context,
        shape: Shape,
        hidden: Float[Array, "B S hidden"],
        *,
        correct: Correction,
        memory_width: int,
    ) -> Tree:
        """The tree in which each node's children are ranked with the correction for that node."""
        logits = self.head(hidden)

        def children(memory: Array, tokens: Array, depth: int | Array) -> tuple[Array, Candidates]:
            row, base = (jax.lax.dynamic_slice_in_dim(x, depth, 1, axis=1) for x in (hidden, logits))
            memory, term = correct(memory, tokens, row.repeat(tokens.shape[1], 1), depth)
            return memory, context.rank(base + term, depth + 1, shape.topk, self.ids)

        def expand(memory: Array, nodes: Frontier) -> tuple[Array, Candidates]:
            return children(nodes.inherit(memory), nodes.tokens, nodes.depth)

        memory = jnp.zeros((len(hidden), 1, memory_width), hidden.dtype)
        memory, first = children(memory, context.root[:, None], 0)
        width = exact_width(shape)
        carry = memory.repeat(width, 1)
        unroll = context.backend in GPU_BACKENDS
        return grow(context, shape, first=first, expand=expand, carry=carry, width=width, unroll=unroll)

    def _with_confidence(self, chain: Tree, hidden: Float[Array, "B S hidden"]) -> Tree:
        """Scores a chain by the confidence head, which sees the tokens before a draft but not the draft."""
        odds = self.odds(hidden, chain.tokens[:, :-1]) / self.confidence_temperatures[: hidden.shape[1]]
        return Tree.chain(chain.tokens[:, 0], chain.tokens[:, 1:], jax.nn.log_sigmoid(odds), chain.logits)
