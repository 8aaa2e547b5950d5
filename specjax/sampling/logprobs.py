"""Logprobs on the device: of a position's token, of its likeliest tokens, and of the ids that a request names."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.accept import top_k
from kernels_pallas.backend import Backend
from specjax.drafters.base import Context
from specjax.layers.batch import ForwardBatch
from specjax.sampling.columns import look_up
from specjax.sampling.metadata import SamplingMetadata, request_of_each_row
from specjax.sampling.params import MAX_LOGPROBS


class Logprobs(NamedTuple):
    token: Float[Array, "*rows"]
    top: Float[Array, "*rows top"]
    top_ids: Int[Array, "*rows top"]
    requested: Float[Array, "*rows ids"]  # of `token_ids_logprob`
    hidden: Float[Array, "*rows hidden"] | None = None  # what the head read, in an engine that returns hidden states

    def at(self, index: int | slice) -> "Logprobs":
        return Logprobs._make(None if part is None else part[index] for part in self)


def num_top_logprobs(vocab: int) -> int:
    return min(MAX_LOGPROBS, vocab)


def compute_logprobs(
    logits: Float[Array, "T V"],
    temperature: Float[Array, "T"],
    *,
    tokens: Int[Array, "T"],
    ids: Int[Array, "T ids"],
    backend: Backend,
) -> Logprobs:
    """All values of a row come from one expression, so a token's logprob equals its entry among the likeliest."""
    num_top = num_top_logprobs(logits.shape[1])
    top_logits, top_ids = top_k(logits, num_top, backend=backend)
    peak = top_logits[:, :1]
    temperature = temperature[:, None]
    log_total = jnp.log(jnp.exp((logits - peak) / temperature).sum(1, keepdims=True))
    picked = look_up(logits, jnp.concatenate([tokens[:, None], top_ids, ids], 1))
    token, top, requested = jnp.split((picked - peak) / temperature - log_total, [1, 1 + num_top], axis=1)
    return Logprobs(token=token[:, 0], top=top, top_ids=top_ids, requested=requested)


def token_logprobs(
    logits: Float[Array, "B Q V"], tokens: Int[Array, "B Q"], temperature: Float[Array, "B"]
) -> Float[Array, "B Q"]:
    """As a request gets them: at its temperature, or at 1 if it is greedy, and before top-k, top-p and min-p."""
    scaled = (logits / jnp.where(temperature > 0, temperature, 1)[:, None, None]).reshape(tokens.size, -1)
    return (look_up(scaled, tokens.reshape(-1, 1))[:, 0] - jax.nn.logsumexp(scaled, 1)).reshape(tokens.shape)


def node_logprobs(
    choices: Int[Array, "B N"],
    metadata: SamplingMetadata,
    *,
    raw: Float[Array, "T V"],
    processed: Float[Array, "T V"],
    context: Context,
    forward_batch: ForwardBatch,
) -> Logprobs:
    """For each of the T rows, the logprobs of the position after it. They may be zeros if no request wants any."""
    owner = request_of_each_row(forward_batch)
    original = metadata.original_logprobs[owner]
    temperature = context.sampling.temperature[owner]
    temperature = jnp.where(original | (temperature == 0), 1, temperature)

    def compute() -> Logprobs:
        return compute_logprobs(
            jnp.where(original[:, None], raw, processed),
            temperature,
            tokens=forward_batch.pack(choices),
            ids=metadata.logprob_ids[owner],
            backend=context.backend,
        )

    def skip() -> Logprobs:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(compute))

    def if_wanted() -> Logprobs:
        return jax.lax.cond(metadata.wants_logprobs.any(), compute, skip)

    # For a GPU the host takes the branch, and so would wait for the whole forward pass.
    return jax.lax.platform_dependent(cuda=compute, default=if_wanted)
