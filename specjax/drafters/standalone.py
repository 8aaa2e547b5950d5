"""STANDALONE: a small language model with the target's tokenizer. PARD is one tuned to draft in parallel."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.drafters.base import Candidates, Context, Drafter, Run
from specjax.drafters.grow import Frontier, from_positions, grow
from specjax.drafters.head import Head
from specjax.drafters.tree import Shape, Tree
from specjax.models.cache import KVCache, Pool
from specjax.models.decoder import Decoder, Scratch
from specjax.models.view import View


class StandaloneState(NamedTuple):
    cache: KVCache
    watermarks: Int[Array, "slots"]  # how many of each request's tokens the cache holds


class Standalone(Drafter):
    """Reads prompts as they are prefilled, and output only when it is next asked to draft.

    So the accepted tokens and the new root go in with one pass, and plain rounds cost nothing.
    """

    has_logits = True

    def __init__(self, model: Decoder, target_vocab: int, mask_token: int | None = None):
        self.name = "STANDALONE" if mask_token is None else "PARD"
        self.mask_token = mask_token
        self.embed, self.stack, self.norm = model.embed, model.stack, model.norm
        # Models of one family pad their vocabulary differently: never propose an id that the target lacks.
        padded = model.config.vocab_size > target_vocab
        self.head = Head(model.head.only(slice(target_vocab)) if padded else model.head)

    @property
    def ids(self) -> Int[Array, "Vd"] | None:
        return self.head.ids

    def shapes(self) -> tuple[Shape, ...]:
        if self.mask_token is not None:
            return (Shape(8, 4, 24), Shape.chain(7), Shape.chain(3))
        return (Shape(5, 4, 16), Shape.chain(3), Shape.chain(1))

    def init(self, pool: Pool) -> StandaloneState:
        return StandaloneState(self.stack.init(pool), jnp.zeros(pool.slots, jnp.int32))

    def observe(self, state: StandaloneState, run: Run) -> StandaloneState:
        if not run.prefill:
            return state
        view = View.causal(run.page_table, run.starts, run.counts, run.tokens.shape[1])
        cache = self.stack(self.embed(view.pack(run.tokens)), view, state.cache).cache
        slots = jnp.where(run.ends, run.slots, len(state.watermarks))
        return StandaloneState(cache, state.watermarks.at[slots].set(run.starts + run.counts, mode="drop"))

    def propose(self, state: StandaloneState, context: Context, shape: Shape) -> tuple[Tree, StandaloneState]:
        state, hidden = self._catch_up(state, context, shape)
        logits = self.head(hidden, self.norm)
        if self.mask_token is not None:
            return from_positions(context, shape, logits, self.ids), state

        def expand(scratch: Scratch, nodes: Frontier) -> tuple[Scratch, Candidates]:
            done = self.stack(self.embed(nodes.view.pack(nodes.tokens)), nodes.view, state.cache, scratch)
            logits = nodes.view.unpack(self.head(done.streams[-1], self.norm))
            return done.scratch, context.rank(logits, nodes.depth + 1, shape.topk, self.ids)

        scratch = self.stack.empty_scratch(len(logits), (shape.steps - 1) * shape.topk)
        return grow(context, shape, context.rank(logits, 1, shape.topk, self.ids), expand, scratch), state

    def _catch_up(
        self, state: StandaloneState, context: Context, shape: Shape
    ) -> tuple[StandaloneState, Float[Array, "B rows hidden"]]:
        """Feeds every unread token up to the root. Returns the root's hidden row, then PARD's mask rows."""
        masks = 0 if self.mask_token is None else shape.steps - 1
        stride = shape.steps + 1  # what one round can commit, so the loop runs once while speculation is on
        goal = context.lengths + context.live

        def feed(loop: tuple[KVCache, Array, Array]) -> tuple[KVCache, Array, Array]:
            cache, read, hidden = loop
            counts = jnp.minimum(goal - read, stride)
            view = View.causal(context.page_table, read, counts, stride + masks)
            tokens = jnp.take_along_axis(context.history, view.positions, 1, mode="clip")
            tokens = jnp.where(view.positions < (read + counts)[:, None], tokens, self.mask_token or 0)
            done = self.stack(self.embed(view.pack(tokens)), view, cache)
            rows = counts[:, None] - 1 + jnp.arange(1 + masks)
            last = jnp.take_along_axis(view.unpack(done.streams[-1]), rows[..., None], 1, mode="clip")
            return done.cache, read + counts, jnp.where(counts[:, None, None] > 0, last, hidden)

        read = jnp.minimum(state.watermarks[context.slots], context.lengths)
        hidden = jnp.zeros((len(read), 1 + masks, self.stack.config.hidden_size), self.stack.dtype)
        cache, _, hidden = jax.lax.while_loop(lambda loop: (loop[1] < goal).any(), feed, (state.cache, read, hidden))
        slots = jnp.where(context.live, context.slots, len(state.watermarks))
        return StandaloneState(cache, state.watermarks.at[slots].set(goal, mode="drop")), hidden
