"""What a drafting method is, and what the step hands it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.accept import gumbel, largest, top_k
from kernels_pallas.backend import Backend
from specjax.drafters.examples import Examples
from specjax.drafters.penalties import Tallied
from specjax.drafters.tree import PLAIN, Shape, Tree
from specjax.errors import ConfigError
from specjax.layers.cache import Cache, CacheConfig
from specjax.layers.image_table import ImageEmbeddings, ImageTable
from specjax.noise import Sampling


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Run:
    """Tokens that the target has just committed, with its features for them.

    In prefill, consecutive rows may be consecutive tiles of one prompt.
    """

    tokens: Int[Array, "B Q"]
    features: Float[Array, "B Q features"]
    starts: Int[Array, "B"]  # the position of each row's first token
    counts: Int[Array, "B"]  # how many of its tokens are real; 0 for padding
    slots: Int[Array, "B"]
    page_table: Int[Array, "B W"]
    prefill: bool = field(metadata={"static": True})
    history: Int[Array, "B context"] | None = None  # each row's request, at least up to the row's end
    images: ImageTable | None = None  # where that request's images lie, if the target can see
    image_embeddings: ImageEmbeddings | None = None  # in prefill, the tokens that are parts of images

    @property
    def continues(self) -> Bool[Array, "B"]:
        """Whether a row carries on where the row above it ends."""
        same_request = (self.slots == jnp.roll(self.slots, 1)) & (self.counts > 0) & (jnp.roll(self.counts, 1) > 0)
        return same_request & (self.starts == jnp.roll(self.starts + self.counts, 1))

    @property
    def ends(self) -> Bool[Array, "B"]:
        """Whether a row holds its request's newest token."""
        return (self.counts > 0) & ~jnp.roll(self.continues, -1)


class Candidates(NamedTuple):
    """The best next tokens after each of W nodes."""

    tokens: Int[Array, "B W K"]
    logprobs: Float[Array, "B W K"]
    logits: Float[Array, "B W Vd"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Context:
    """The requests to draft for. The target has seen every token before the root, but not the root."""

    history: Int[Array, "B context"]  # prompt and output, up to and including the root
    root: Int[Array, "B"]
    lengths: Int[Array, "B"]  # the root's position; 0 in a row that is not live
    live: Bool[Array, "B"]  # a row that is not live must write to no page and no slot
    slots: Int[Array, "B"]
    page_table: Int[Array, "B W"]
    sampling: Sampling
    rejection: bool = field(default=False, metadata={"static": True})
    backend: Backend = field(default="reference", metadata={"static": True})
    images: ImageTable | None = None
    target_cache: Cache | None = None  # to be read only, by a drafter that attends to the target's own keys
    window_table: Int[Array, "B W"] | None = None  # of that cache's sliding layers, if they have their own pool
    penalties: Tallied | None = None  # which `rank` applies
    accept: Callable[..., Any] | None = None  # a rule of the user's own, as a `jax.tree_util.Partial`

    @property
    def text_lengths(self) -> Int[Array, "B"]:
        """With the root; 0 in a row that is not live."""
        return jnp.where(self.live, self.lengths + 1, 0)

    def rank(
        self,
        logits: Float[Array, "B W Vd"],
        depth: int | Int[Array, "#W"] | Int[Array, ""],
        k: int,
        ids: Int[Array, "Vd"] | None = None,
    ) -> Candidates:
        """The k tokens that the target is likeliest to pick `depth` positions after the root.

        A sampled request's candidates are ranked with the very noise that the target will use there, and under its
        penalties for the text up to the root.
        `ids` gives the target's id for each logit, if the draft's vocabulary is smaller.
        """
        pick = functools.partial(top_k, k=k, backend=self.backend)
        ranked = self._ranked(logits, depth, ids, pick)
        return ranked if ids is None else ranked._replace(tokens=ids[ranked.tokens])

    def rank_among(
        self, logits: Float[Array, "B W C"], depth: Int[Array, "W"], k: int, ids: Int[Array, "B W C"]
    ) -> Candidates:
        """As `rank`, where each row has logits for a few tokens of its own."""
        ranked = self._ranked(logits, depth, ids, functools.partial(largest, k=k))
        return ranked._replace(tokens=jnp.take_along_axis(ids, ranked.tokens, -1, mode="clip"))

    def _ranked(
        self,
        logits: Float[Array, "B W C"],
        depth: int | Array,
        ids: Int[Array, "*#BW C"] | None,
        pick: Callable[[Array], tuple[Array, Array]],
    ) -> Candidates:
        """Its `tokens` are indices into `logits`."""
        logits = jnp.where(jnp.isnan(logits), 0, logits.clip(-1e9, 1e9))
        if self.penalties is not None:
            logits = self.penalties.apply(logits, ids)
        root = self.lengths[:, None]
        depths = jnp.reshape(depth, (1, -1))
        # Rejection sampling may not meet a draw again in a later round, so its keys belong to this root.
        keys = self.sampling.keys(root, stream=3 * depths) if self.rejection else self.sampling.keys(root + depths)
        noise = gumbel(keys[..., :1], keys[..., 1:], jnp.arange(logits.shape[-1]) if ids is None else ids)
        temperature = self.sampling.temperature[:, None, None]
        scaled = logits / jnp.where(temperature > 0, temperature, 1)
        noisy = scaled + jnp.where(temperature > 0, noise, 0)
        values, picked = pick(noisy)
        scores = noisy
        if self.rejection:  # the planner reads the log-probability, which must then not depend on the token drawn
            values = scaled.max(-1, keepdims=True)
            scores = scaled
        logprobs = values - values[..., :1] - jnp.log(jnp.exp(scores - values[..., :1]).sum(-1, keepdims=True))
        return Candidates(tokens=picked, logprobs=jnp.minimum(logprobs, 0), logits=logits)


class Drafter(nnx.Module):
    """A drafting method. This base class proposes nothing, which is plain decoding.

    Its methods run inside jitted steps: they are pure, and keep all that changes in the state from `init`.
    """

    name: str = "NONE"
    taps: tuple[int, ...] = ()  # the target streams in `Run.features`; see `models.decoder.FINAL`
    has_logits: bool = False  # whether its chains carry `Tree.logits`, which rejection sampling needs
    # Whether all that it knows of a page's tokens is stored under that page's number. A drafter with any other
    # state would miss the tokens of a prefix hit, so the prefix cache is off for it.
    state_in_pages: bool = False

    @property
    def ids(self) -> Int[Array, "Vd"] | None:
        """The target's id for each entry of `Tree.logits`; None if entry i is id i."""
        return None

    def shapes(self) -> tuple[Shape, ...]:
        """The shapes that the tuner may pick, largest first. They also fill in a partly pinned shape."""
        return (PLAIN,)

    def pin(self, steps: int | None, topk: int | None, nodes: int | None) -> Shape:
        """The shape that a user asks for with some of these numbers."""
        largest = self.shapes()[0]
        if topk is not None and topk > 1:
            nodes = nodes or max(largest.nodes, (steps or 0) + 1)
            return Shape(steps=min(steps or largest.steps, nodes - 1), topk=topk, nodes=nodes)
        if steps and nodes and nodes > steps + 1:
            raise ConfigError(
                f"speculative_num_draft_tokens is {nodes}, but a chain of {steps} drafts has {steps + 1} nodes: "
                "lower it, or raise speculative_eagle_topk for a tree"
            )
        if nodes:
            return Shape.chain(nodes - 1)
        return Shape.chain(steps or largest.steps)

    def init(self, pool: CacheConfig) -> Any:
        """The drafter's empty state: any pytree of arrays."""
        return ()

    def observe(self, state: Any, run: Run) -> Any:
        """Takes in committed tokens, after each prefill chunk and each verify, also a plain one."""
        return state

    def propose(self, state: Any, context: Context, shape: Shape) -> tuple[Tree, Any]:
        """A tree of `shape.nodes` nodes, at most `shape.steps` deep. Never called for the plain shape."""
        raise NotImplementedError(f"{type(self).__name__} proposes nothing")

    def loss(self, examples: Examples) -> tuple[Float[Array, "R A S"], Int[Array, "R A S"]]:
        """For training a drafter of your own: each draft's loss, and the token that a greedy chain has there."""
        raise NotImplementedError(f"{type(self).__name__} has no loss")
