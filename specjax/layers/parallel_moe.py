"""Experts that run beside a dense MLP, from the same stream. Each branch has its own norm before it and after it."""

from dataclasses import dataclass

from jax import lax
from jaxtyping import Array, Float

from kernels_pallas.mesh import TP, on_shards
from kernels_pallas.quantised import Matrix
from specjax.layers.linear import stream_spec, sum_over_shards
from specjax.layers.mlp import MLPConfig
from specjax.layers.moe import MoE, MoEConfig, plus
from specjax.layers.norm import RMSNorm
from specjax.weights.source import Weights
from specjax.weights.weight import Stored, Weight, specs_of


@dataclass(frozen=True, kw_only=True)
class ParallelMoEConfig(MoEConfig):
    dense: MLPConfig
    norm_eps: float

    def build(self, weights: Weights, name: str, *, hidden: int) -> "ParallelMoE":
        return ParallelMoE(weights, name, self, hidden=hidden)


class ParallelMoE(MoE):
    def __init__(self, weights: Weights, name: str, config: ParallelMoEConfig, *, hidden: int):
        super().__init__(weights, name, config, hidden=hidden)

        def norm(tensor: str) -> RMSNorm:
            return RMSNorm(weights, tensor, width=hidden, eps=config.norm_eps)

        self.dense = config.dense.build(weights, name, hidden=hidden)
        self.dense_output_norm = norm("post_feedforward_layernorm_1")
        self.router_norm = norm("router.norm")
        self.experts_norm = norm("pre_feedforward_layernorm_2")
        self.experts_output_norm = norm("post_feedforward_layernorm_2")
        self.expert_scales = Weight.load(
            weights, Stored("router.per_expert_scale", (config.num_experts,), float32=True)
        )

    def __call__(
        self,
        x: Float[Array, "T hidden"],
        norm: RMSNorm,
        *,
        residual: Float[Array, "T hidden"] | None,
        sequence_parallel: bool,
        ahead: Matrix | None = None,
    ) -> Float[Array, "T hidden"]:
        """`norm` is the dense branch's."""
        shards = self.routed.shards

        def local(own: ParallelMoE, x: Array) -> Array:
            if sequence_parallel:
                x = lax.all_gather(x, TP, tiled=True)
            choices, shares = own.route(own.router_norm(x) * x.shape[1] ** -0.5)
            y = own.routed(x, choices, shares * own.expert_scales[choices], norm=own.experts_norm)
            return own.experts_output_norm(sum_over_shards(y, sequence_parallel) if shards > 1 else y)

        rows = stream_spec(shards, sequence_parallel)
        y = on_shards(local, (specs_of(self), rows), rows)(self, x)
        y += self.dense_output_norm(
            self.dense(x, norm, residual=None, sequence_parallel=sequence_parallel, ahead=ahead)
        )
        return plus(residual, y)
