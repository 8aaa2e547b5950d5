"""What each request of a batch does to the target's logits, and which logprobs it wants, as device data."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.drafters.penalties import Penalties
from specjax.layers.batch import ForwardBatch

# (logits, text, length, arguments) -> logits. The first `length` tokens of the text are prompt and output so far.
Processor = Callable[[Float[Array, "V"], Int[Array, "context"], Int[Array, ""], Float[Array, "A"]], Float[Array, "V"]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class SamplingMetadata:
    """Lists of ids are padded with -1."""

    prompt_lengths: Int[Array, "B"]
    frequency_penalty: Float[Array, "B"]
    presence_penalty: Float[Array, "B"]
    repetition_penalty: Float[Array, "B"]
    bias_ids: Int[Array, "B biases"]
    biases: Float[Array, "B biases"]
    barred_ids: Int[Array, "B stops"]  # the stop tokens that a minimum length holds back
    barred_until: Int[Array, "B"]  # the first position at which one of those may stand
    has_grammar: Bool[Array, "B"]
    uses_processor: Bool[Array, "B P"]
    processor_arguments: Float[Array, "B P A"]
    wants_logprobs: Bool[Array, "B"]
    original_logprobs: Bool[Array, "B"]  # whether those are of the raw logits
    logprob_ids: Int[Array, "B ids"]

    # The host does not send these two with each round.
    grammar_masks: Int[Array, "T words"] | None = None  # for each row of logits, a bit for each token that may follow
    processors: tuple[Processor, ...] = field(default=(), metadata={"static": True})

    @property
    def penalties(self) -> Penalties:
        return Penalties(self.prompt_lengths, self.frequency_penalty, self.presence_penalty, self.repetition_penalty)


def request_of_each_row(forward_batch: ForwardBatch) -> Int[Array, "T"]:
    requests = jnp.arange(len(forward_batch.positions))
    return forward_batch.pack(jnp.broadcast_to(requests[:, None], forward_batch.positions.shape))
