"""The decoder layer that targets and drafters share: a mixer, a feed-forward part or both, on residual branches."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from kernels_pallas.quantised import Matrix
from specjax.layers.batch import ForwardBatch
from specjax.layers.cache import LayerState, Pending
from specjax.layers.mixer import LayerOutput, MixerConfig
from specjax.layers.mlp import MLP, FeedForwardConfig
from specjax.layers.moe import MoE
from specjax.layers.no_mixer import NoMixer
from specjax.layers.norm import RMSNorm
from specjax.layers.per_layer_input import PerLayerBranch, PerLayerInputConfig
from specjax.layers.sparse_mla import SparseMLAConfig
from specjax.weights.source import Weights
from specjax.weights.weight import Stored, Weight


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """Each norm is given by its tensor's name within the layer. None leaves it out."""

    hidden_size: int
    norm_eps: float
    mixer: MixerConfig
    mlp: FeedForwardConfig | None
    input_norm: str | None = "input_layernorm"
    mixer_output_norm: str | None = None  # on the branch's result, before it joins the stream
    mlp_norm: str = "post_attention_layernorm"
    mlp_output_norm: str | None = None
    mixer_inputs: int | None = None  # the width of a separate input, if the mixer does not read the stream
    keys_from: int | None = None  # the earlier layer whose keys and values it reads, if it has only queries
    per_layer_input: PerLayerInputConfig | None = None  # a third branch, after the feed-forward part
    output_scale: str | None = None  # a tensor of one number, by which the layer finally multiplies the stream

    @property
    def stands_alone(self) -> bool:
        return self.keys_from is None and self.per_layer_input is None and not isinstance(self.mixer, SparseMLAConfig)


class DecoderLayer(nnx.Module):
    def __init__(self, weights: Weights, config: LayerConfig):
        """`weights` is the source under this layer's prefix."""
        hidden = config.hidden_size

        def norm(name: str | None) -> RMSNorm | None:
            return RMSNorm(weights, name, width=hidden, eps=config.norm_eps) if name else None

        self.shards = weights.shards
        self.input_norm = nnx.data(norm(config.input_norm))
        inputs = config.mixer_inputs or hidden
        self.mixer = config.mixer.build(weights, inputs=inputs, hidden=hidden, eps=config.norm_eps)
        self.mixer_output_norm = nnx.data(norm(config.mixer_output_norm))
        self.mlp_norm = nnx.data(norm(config.mlp_norm) if config.mlp else None)
        self.mlp = nnx.data(config.mlp.build(weights, "mlp", hidden=hidden) if config.mlp else None)
        self.mlp_output_norm = nnx.data(norm(config.mlp_output_norm))
        self.per_layer_branch: PerLayerBranch | None = nnx.data(None)
        if config.per_layer_input:
            self.per_layer_branch = PerLayerBranch(weights, config.per_layer_input, hidden=hidden, eps=config.norm_eps)
        self.output_scale: Weight | None = nnx.data(None)
        if config.output_scale:
            self.output_scale = Weight.load(weights, Stored(config.output_scale, (1,)))

    # Its own jit, with the layer's number as data, so that a deep model is traced and lowered once.
    @jax.jit
    def __call__(
        self,
        x: Float[Array, "T hidden"],
        batch: ForwardBatch,
        state: LayerState,
        *,
        layer: int | Int[Array, ""] = 0,
        pending: Pending | None = None,
        mixer_input: Any = None,
        per_layer_input: Float[Array, "T width"] | None = None,
        ahead: Matrix | None = None,
    ) -> LayerOutput:
        """`layer` and `pending` are as in `Mixer.__call__`. The mixer reads `mixer_input` in place of `x`, if given.

        `ahead` is that of the next layer's mixer.
        """
        out_options: dict[str, Any] = {"sequence_parallel": batch.sequence_parallel(self.shards)}
        mlp_options = dict(out_options)
        if isinstance(self.mlp, MLP | MoE):
            out_options["ahead"] = self.mlp.ahead
            mlp_options["ahead"] = ahead

        if not isinstance(self.mixer, NoMixer):
            source = x if mixer_input is None else mixer_input
            y, state, pending = self._mix(source, batch, state=state, layer=jnp.asarray(layer), pending=pending)
            x = _joined(x, functools.partial(self.mixer.out, y, **out_options), self.mixer_output_norm)
        if self.mlp is not None and self.mlp_norm is not None:
            x = _joined(x, functools.partial(self.mlp, x, self.mlp_norm, **mlp_options), self.mlp_output_norm)
        if self.per_layer_branch is not None:
            assert per_layer_input is not None
            x += self.per_layer_branch(x, per_layer_input)
        if self.output_scale is not None:
            x *= self.output_scale[...]
        return LayerOutput(x, state, pending)

    def _mix(
        self, x: Any, batch: ForwardBatch, *, state: LayerState, layer: Int[Array, ""], pending: Pending | None
    ) -> LayerOutput:
        if batch.parts:
            return self.mixer.mix_parts(x, self.input_norm, batch, state=state, layer=layer)
        return self.mixer(x, self.input_norm, batch, state=state, layer=layer, pending=pending)


def _joined(
    x: Float[Array, "T hidden"], branch: Callable[..., Array], norm: RMSNorm | None
) -> Float[Array, "T hidden"]:
    """The stream plus a branch's result. With no norm in between, the branch's last product adds the stream itself."""
    return branch(residual=x) if norm is None else x + norm(branch(residual=None))
