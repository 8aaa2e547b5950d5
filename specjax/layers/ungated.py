"""MLPs and experts with no gate, whose activation is the square of ReLU. The experts may work in a narrower space."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from kernels_pallas.quantised import Matrix
from specjax.layers.linear import Linear
from specjax.layers.mlp import FeedForward, FeedForwardConfig
from specjax.layers.moe import MoE, MoEConfig, RoutedExperts, plus
from specjax.layers.norm import RMSNorm, normed
from specjax.weights.sharding import Split
from specjax.weights.source import Weights


def squared_relu(x: Float[Array, "*T inner"]) -> Float[Array, "*T inner"]:
    positive = jnp.maximum(x, 0)
    return positive * positive


@dataclass(frozen=True, kw_only=True)
class UngatedMLPConfig(FeedForwardConfig):
    def build(self, weights: Weights, name: str, *, hidden: int) -> "UngatedMLP":
        return UngatedMLP(weights, name, width=self.width, hidden=hidden)


class UngatedMLP(FeedForward):
    def __init__(self, weights: Weights, name: str, *, width: int, hidden: int):
        self.up = Linear.load(weights, f"{name}.up_proj", inputs=hidden, outputs=width, split=Split("mlp"))
        self.down = Linear.load(weights, f"{name}.down_proj", inputs=width, outputs=hidden, split=Split("mlp", 1))

    def __call__(
        self,
        x: Float[Array, "T hidden"],
        norm: RMSNorm,
        *,
        residual: Float[Array, "T hidden"] | None,
        sequence_parallel: bool,
    ) -> Float[Array, "T hidden"]:
        inner = squared_relu(self.up(x, norm, sequence_parallel=sequence_parallel))
        return self.down(inner, residual=residual, sequence_parallel=sequence_parallel)


@dataclass(frozen=True, kw_only=True)
class UngatedMoEConfig(MoEConfig):
    latent_size: int | None = None  # of what the routed experts take and give, if that is not the stream

    def build(self, weights: Weights, name: str, *, hidden: int) -> "UngatedMoE":
        return UngatedMoE(weights, name, self, hidden=hidden)


class UngatedExperts(RoutedExperts):
    first_products: ClassVar[tuple[str, ...]] = ("up_proj",)

    def _activate(self, up: Float[Array, "*T inner"]) -> Float[Array, "*T inner"]:  # type: ignore[override]
        return squared_relu(up)


class UngatedMoE(MoE):
    config: UngatedMoEConfig

    def __init__(self, weights: Weights, name: str, config: UngatedMoEConfig, *, hidden: int):
        super().__init__(weights, name, replace(config, shared_width=0), hidden=hidden)
        self.ungated_shared = UngatedMLP(weights, f"{name}.shared_experts", width=config.shared_width, hidden=hidden)
        self.narrow: Linear | None = nnx.data(None)
        self.widen: Linear | None = nnx.data(None)
        if config.latent_size:
            self.narrow = Linear.load(weights, f"{name}.fc1_latent_proj", inputs=hidden, outputs=config.latent_size)
            self.widen = Linear.load(weights, f"{name}.fc2_latent_proj", inputs=config.latent_size, outputs=hidden)

    def _load_experts(self, weights: Weights, name: str, *, hidden: int) -> RoutedExperts:
        return UngatedExperts(weights, name, self.config, hidden=self.config.latent_size or hidden)

    def _own_part(
        self,
        x: Float[Array, "T hidden"],
        norm: RMSNorm | None,
        *,
        residual: Float[Array, "T hidden"] | None,
        ahead: Matrix | None,
    ) -> Float[Array, "T hidden"]:
        x = normed(x, norm)
        if self.narrow is None or self.widen is None:
            routed = self.routed(x, *self.route(x))
        else:  # widening is linear, so each device widens its own part of the sum
            routed = self.widen.local(self.routed(self.narrow.local(x), *self.route(x)))
        shared = self.ungated_shared
        return plus(residual, shared.down.local(squared_relu(shared.up.local(x)), residual=routed, ahead=ahead))
