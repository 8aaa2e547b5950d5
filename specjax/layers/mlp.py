"""The gated MLP, and what every feed-forward part of a layer has in common with it."""

from dataclasses import dataclass

from flax import nnx
from jaxtyping import Array, Float

from kernels_pallas.linear import Activation
from kernels_pallas.quantised import Matrix
from specjax.layers.linear import Linear, Projection
from specjax.layers.norm import RMSNorm
from specjax.weights.sharding import Split
from specjax.weights.source import Weights


class FeedForward(nnx.Module):
    """The half of a layer that takes each token by itself. It has no state."""

    def __call__(
        self,
        x: Float[Array, "T hidden"],
        norm: RMSNorm,
        *,
        residual: Float[Array, "T hidden"] | None,
        sequence_parallel: bool,
    ) -> Float[Array, "T hidden"]:
        """Its result for `norm(x)`, plus any residual."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class FeedForwardConfig:
    width: int
    activation: Activation = "silu"

    def build(self, weights: Weights, name: str, *, hidden: int) -> FeedForward:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class MLPConfig(FeedForwardConfig):
    bias: bool = False

    def build(self, weights: Weights, name: str, *, hidden: int) -> "MLP":
        return MLP(weights, name, self, hidden=hidden)


class MLP(FeedForward):
    def __init__(self, weights: Weights, name: str, config: MLPConfig, *, hidden: int):
        self.activation = config.activation
        both = [Projection(f"{name}.{part}_proj", config.width, Split("mlp")) for part in ("gate", "up")]
        self.gate_up = Linear.load_joined(weights, both, inputs=hidden, bias=config.bias)
        self.down = Linear.load(
            weights, f"{name}.down_proj", inputs=config.width, outputs=hidden, bias=config.bias, split=Split("mlp", 1)
        )

    @property
    def ahead(self) -> Matrix | None:
        """`Linear.ahead` of its first product."""
        return self.gate_up.ahead

    def __call__(
        self,
        x: Float[Array, "T hidden"],
        norm: RMSNorm,
        *,
        residual: Float[Array, "T hidden"] | None,
        sequence_parallel: bool,
        ahead: Matrix | None = None,
    ) -> Float[Array, "T hidden"]:
        inner = self.gate_up(
            x, norm, gated=True, activation=self.activation, sequence_parallel=sequence_parallel, ahead=self.down.ahead
        )
        return self.down(inner, residual=residual, sequence_parallel=sequence_parallel, ahead=ahead)
