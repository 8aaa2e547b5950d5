"""The language model of every family: an embedding, a stack of layers and a head. Families differ in their config."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from kernels_pallas import mesh
from kernels_pallas.backend import Backend
from specjax.errors import RequestError
from specjax.layers import lora
from specjax.layers.batch import ForwardBatch
from specjax.layers.cache import Cache, CacheConfig, Pending
from specjax.layers.embedding import Embedding
from specjax.layers.image_table import ImageEmbeddings
from specjax.layers.linear import Linear
from specjax.layers.norm import RMSNorm
from specjax.layers.per_layer_input import PerLayerEmbedding
from specjax.layers.stack import Stack, StackOutput
from specjax.models.config import ModelConfig
from specjax.models.vision.encoder import Encoder
from specjax.weights.refill import Deriving
from specjax.weights.sharding import VOCAB
from specjax.weights.source import Weights

FINAL = -1  # the tap after the final norm; tap j >= 0 is the residual stream entering layer j


class Decoder(Deriving):
    """A target, or a standalone draft."""

    def __init__(self, weights: Weights, config: ModelConfig):
        self.config = config
        self.adapter_names: tuple[str, ...] = ()  # of the LoRA adapters whose factors its layers hold
        hidden = config.hidden_size
        self.embed = Embedding(weights, "embed_tokens", vocab_size=config.vocab_size, width=hidden)
        self.stack = Stack(weights, {f"layers.{number}": layer for number, layer in enumerate(config.layer_configs)})
        self.norm = RMSNorm(weights, config.final_norm, width=hidden, eps=config.norm_eps)
        self.per_layer_embed: PerLayerEmbedding | None = nnx.data(None)
        per_layer = config.layer_configs[0].per_layer_input
        if per_layer:
            self.per_layer_embed = PerLayerEmbedding(
                weights,
                vocab_size=config.vocab_size,
                hidden=hidden,
                layers=config.layers,
                width=per_layer.width,
                eps=config.norm_eps,
            )
        self.tied = config.tie_word_embeddings and "lm_head.weight" not in weights
        if self.tied:
            self.head = self._tied_head(weights.backend)
        else:
            self.head = Linear.load(weights, "lm_head", inputs=hidden, outputs=config.vocab_size, split=VOCAB)
        self.encoder = nnx.data(Encoder(weights, config.vision) if config.vision else None)

    def _tied_head(self, backend: Backend) -> Linear:
        """On an accelerator it is a transposed copy, which costs the table's memory again and streams faster."""
        table = self.embed.weight
        return Linear.derived(
            [table[...]], backend=backend, split=VOCAB, shards=table.shards, outputs=self.config.vocab_size
        )

    def refresh(self) -> None:
        if self.tied:  # in place, as a drafter may share the head
            self.head.weight.fill(self._tied_head(self.head.backend).weight.values)

    def __call__(
        self,
        tokens: Int[Array, "B Q"],
        batch: ForwardBatch,
        cache: Cache,
        *,
        pending: Sequence[Pending] | None = None,
        image_embeddings: ImageEmbeddings | None = None,
    ) -> StackOutput:
        rows = batch.pack(tokens)
        x = self.first_stream(rows)
        inputs = None if self.per_layer_embed is None else lora.for_batch(self.per_layer_embed, batch)(rows, x)
        return self.stack(x, batch, cache, pending=pending, image_embeddings=image_embeddings, per_layer_inputs=inputs)

    def first_stream(self, tokens: Int[Array, "*T"]) -> Float[Array, "*T hidden"]:
        """What enters the first layer. The scale is not the table's own, so it is not lent to a drafter with it."""
        return self.embed.scaled(tokens, self.config.embedding_scale)

    @jax.jit
    def read(self, tokens: Int[Array, "T"]) -> StackOutput:
        """One causal pass over a whole text, with the reference attention and nothing cached."""
        zero = jnp.zeros(1, jnp.int32)
        batch = ForwardBatch.causal(page_table=zero[None], starts=zero, width=len(tokens))
        cache = self.stack.init_cache(CacheConfig(slots=1, context_length=1, pages=1, page_size=mesh.size(mesh.CP)))
        return self(tokens[None], batch, cache)

    def logits(self, stream: Float[Array, "*T hidden"]) -> Float[Array, "*T V"]:
        return softcapped(self.head(stream, self.norm, dtype=jnp.float32), self.config.logit_softcap)

    def check_taps(self, taps: Sequence[int]) -> None:
        if not isinstance(taps, Iterable):
            raise RequestError(f"taps must be a sequence, got {taps!r}")
        if not all(FINAL <= tap <= self.config.layers for tap in taps):
            raise RequestError(f"taps must be from {FINAL} to {self.config.layers}, got {list(taps)}")

    def features(self, output: StackOutput, taps: Sequence[int]) -> Float[Array, "T features"]:
        """The tapped streams, side by side."""
        tapped = [self.norm(output.streams[-1]) if tap == FINAL else output.streams[tap] for tap in taps]
        return jnp.concatenate(tapped, -1) if tapped else output.streams[0][:, :0]


def adapter_id(names: Sequence[str], lora_path: str | None) -> int:
    """The number by which a pass knows the adapter of this name."""
    if lora_path is None:
        return 0
    if lora_path not in names:
        raise RequestError(f"lora_path {lora_path!r} is none of the loaded adapters ({', '.join(names) or 'none'})")
    return 1 + names.index(lora_path)


def softcapped(logits: Float[Array, "*T V"], cap: float | None) -> Float[Array, "*T V"]:
    return logits if cap is None else cap * jnp.tanh(logits / cap)
