"""What each of the package's methods minimises, and what it would draft, for one block of anchors at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from specjax.drafters.block import BlockDrafter
from specjax.drafters.dflash2 import DFlash2
from specjax.drafters.domino import Domino
from specjax.drafters.eagle import Eagle
from specjax.drafters.examples import at
from specjax.training.attention import blocks_of, unblocked
from specjax.training.forward import draft_hidden
from specjax.training.objective import Batch, Guesses, Model, Params

MAX_LOGITS = 2**27  # that the loss holds at once, for each row

# How the names of the tensors start that come after the layers.
_HEADS = (
    "lm_head.", "markov_head.", "confidence_head.", "candidate_selector.", "prefix_gru.", "embed_proj.", "logit_head.",
)  # fmt: skip

Trainable = Eagle | BlockDrafter
Build = Callable[[Params], Trainable]


class Recipe(NamedTuple):
    """The weights of a loss's terms."""

    position_decay: float
    token: float = 0  # cross-entropy against the answer's token
    distribution: float = 0  # cross-entropy against the target's distribution
    distance: float = 0  # the L1 distance to that distribution
    confidence: float = 0  # the confidence head's cross-entropy against the chance of acceptance
    selection: float = 0  # DFlash2's selector's cross-entropy among the tokens that the head keeps


_DISTILLED = Recipe(0.8, distribution=1)
_BLOCK = Recipe(math.exp(-1 / 4), token=1)
RECIPES = {
    "EAGLE3": _DISTILLED,
    "DFLASH": _BLOCK,
    "DSPARK": _BLOCK._replace(token=0.1, distance=0.9, confidence=1),
    "NEXTN": _DISTILLED,
    "EAGLE": _DISTILLED,
    "PEAGLE": _DISTILLED,
    "DFLASH2": _BLOCK._replace(selection=1),
    "DOMINO": _BLOCK,
    "JETSPEC": _BLOCK,
}


def differentiate(
    build: Build, recipe: Recipe, model: Model, batch: Batch, weights: Float[Array, "R A S"]
) -> tuple[Array, Params]:
    """The heads' gradient is taken a block of anchors at a time, so no logits wait for the backward pass."""
    params, frozen = model
    rows, features, anchors = batch
    heads = {name: x for name, x in params.items() if name.startswith(_HEADS)}
    body = {name: x for name, x in params.items() if name not in heads}
    steps = weights.shape[-1]

    def hidden_of(body: Params) -> Array:
        return draft_hidden(build(heads | body), rows, taps=features.taps, anchors=anchors, steps=steps)

    def loss_of(heads: Params, hidden: Array, places: Array, weights: Array) -> Array:
        labels = at(rows.tokens, places + 1)
        if frozen.draft_ids is not None:
            labels = frozen.draft_ids[labels]
        each = _losses(
            recipe,
            build(heads | body),
            hidden=hidden,
            previous=at(rows.tokens, places),
            target_logits=frozen.teacher(at(features.final, places)),
            labels=labels,
        )
        return (each * jnp.where(labels >= 0, weights, 0)).sum()

    def block(sums: tuple[Array, Params], parts: tuple[Array, ...]) -> tuple[tuple[Array, Params], Array]:
        loss, (of_heads, of_hidden) = jax.value_and_grad(loss_of, (0, 1))(heads, *parts)
        return jax.tree.map(jnp.add, sums, (loss, of_heads)), of_hidden

    hidden, backward = jax.vjp(hidden_of, body)
    places = anchors[..., None] + jnp.arange(steps)
    blocks = blocks_of((hidden, places, weights), MAX_LOGITS // (steps * frozen.teacher.size))
    (loss, of_heads), of_hidden = jax.lax.scan(block, (jnp.zeros(()), jax.tree.map(jnp.zeros_like, heads)), blocks)
    (of_body,) = backward(unblocked(of_hidden, anchors.shape[1]))
    return loss, of_heads | of_body


def guess(build: Build, params: Params, batch: Batch, steps: int) -> Guesses:
    """EAGLE's layers go on from the true tokens, and every head from the drafts."""
    rows, features, anchors = batch
    drafter = build(jax.tree.map(functools.partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=7), params))
    hidden = draft_hidden(drafter, rows, taps=features.taps, anchors=anchors, steps=steps)

    def pick(carry: tuple[Array, Any], position: tuple[Array, Array]) -> tuple[tuple[Array, Any], tuple[Array, Array]]:
        previous, memory = carry
        row, depth = position
        logits = drafter.head(row)
        if isinstance(drafter, DFlash2):
            scores, kept = _selected(drafter, logits, hidden=row, previous=previous)
            token = jnp.take_along_axis(kept, scores.argmax(-1, keepdims=True), -1)[..., 0]
            return (token, memory), (previous, token)
        if memory is not None:
            memory, term = _correction(drafter, memory, previous, row, depth)
            logits += term
        token = logits.argmax(-1) if drafter.ids is None else drafter.ids[logits.argmax(-1)]
        return (token, memory), (previous, token)

    start = (at(rows.tokens, anchors), _empty_memory(drafter, hidden))
    _, by_step = jax.lax.scan(pick, start, (jnp.moveaxis(hidden, 2, 0), jnp.arange(steps)))
    previous, drafts = (jnp.moveaxis(x, 0, 2) for x in by_step)
    return Guesses(drafts, _confidence_odds(drafter, hidden, previous))


def draft_logits(
    drafter: Trainable, hidden: Float[Array, "R A S hidden"], previous: Int[Array, "R A S"]
) -> Float[Array, "R A S Vd"]:
    """`previous` is the token before each draft. DFlash2's are its head's, before the selector."""
    logits = drafter.head(hidden)
    memory = _empty_memory(drafter, hidden)
    if memory is None:
        return logits
    assert isinstance(drafter, BlockDrafter)
    if drafter.markov is not None and drafter.markov.kind != "rnn":  # it has no memory, so all positions go at once
        embedded = drafter.markov.embed(previous)
        return logits + drafter.markov(embedded, embedded, hidden)[1]
    by_step = (jnp.moveaxis(previous, 2, 0), jnp.moveaxis(hidden, 2, 0), jnp.arange(hidden.shape[2]))
    _, terms = jax.lax.scan(lambda memory, position: _correction(drafter, memory, *position), memory, by_step)
    return logits + jnp.moveaxis(terms, 0, 2)


def _empty_memory(drafter: Trainable, hidden: Float[Array, "R A S hidden"]) -> Float[Array, "R A memory"] | None:
    """Of a head that corrects each position's logits for the drafts before it."""
    if isinstance(drafter, Domino):
        return jnp.zeros((*hidden.shape[:2], drafter.gru.width), hidden.dtype)
    if isinstance(drafter, BlockDrafter) and drafter.markov is not None:
        return jnp.zeros((*hidden.shape[:2], drafter.layout.markov_rank), hidden.dtype)
    return None


def _correction(
    drafter: Any, memory: Float[Array, "R A memory"], previous: Int[Array, "R A"], row: Array, depth: Int[Array, ""]
) -> tuple[Float[Array, "R A memory"], Float[Array, "R A Vd"]]:
    if isinstance(drafter, Domino):
        return drafter.correct(memory, previous, row, depth)
    return drafter.markov(memory, drafter.markov.embed(previous), row)


def _selected(
    drafter: DFlash2, logits: Float[Array, "*N V"], *, hidden: Float[Array, "*N hidden"], previous: Int[Array, "*N"]
) -> tuple[Float[Array, "*N kept"], Int[Array, "*N kept"]]:
    """The tokens that the head keeps at each position, and the selector's scores for them."""
    values, kept = jax.lax.top_k(logits, drafter.kept)
    gains = drafter.selector(
        hidden.reshape(1, previous.size, -1), previous.reshape(1, -1, 1), kept.reshape(1, previous.size, -1)
    )
    return values + gains.reshape(values.shape), kept


def _confidence_odds(
    drafter: Trainable, hidden: Float[Array, "R A S hidden"], previous: Int[Array, "R A S"]
) -> Float[Array, "R A S"] | None:
    """The confidence head's logits before calibration, if there is such a head."""
    return None if isinstance(drafter, Eagle) or drafter.confidence is None else drafter.odds(hidden, previous)


def _losses(
    recipe: Recipe,
    drafter: Trainable,
    *,
    hidden: Float[Array, "R A S hidden"],
    previous: Int[Array, "R A S"],
    target_logits: Float[Array, "R A S Vd"],
    labels: Int[Array, "R A S"],
) -> Float[Array, "R A S"]:
    """Each draft's loss. The target's logits and the labels are over the draft's vocabulary."""
    logits = draft_logits(drafter, hidden, previous)
    draft_logprobs = jax.nn.log_softmax(logits)
    target_probs = jax.nn.softmax(target_logits)
    loss = jnp.zeros(labels.shape)
    if recipe.token:
        loss -= recipe.token * jnp.where(labels[..., None] == jnp.arange(logits.shape[-1]), draft_logprobs, 0).sum(-1)
    if recipe.distribution:
        loss -= recipe.distribution * (target_probs * draft_logprobs).sum(-1)
    if recipe.distance:
        distance = jnp.abs(jnp.exp(draft_logprobs) - target_probs).sum(-1)
        loss += recipe.distance * distance
        odds = _confidence_odds(drafter, hidden, previous)
        if odds is not None:
            accepted = jax.lax.stop_gradient(1 - distance / 2)
            loss += recipe.confidence * optax.sigmoid_binary_cross_entropy(odds, accepted)
    if recipe.selection:  # it is 0 where the head has not kept the answer's token
        assert isinstance(drafter, DFlash2)
        scores, kept = _selected(drafter, logits, hidden=hidden, previous=previous)
        loss -= recipe.selection * jnp.where(kept == labels[..., None], jax.nn.log_softmax(scores), 0).sum(-1)
    return loss
