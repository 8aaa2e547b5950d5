"""A mixture of experts in place of a layer's MLP."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from kernels_pallas.experts import Rule, mix_experts, project_and_route, route
from kernels_pallas.linear import ACTIVATIONS
from kernels_pallas.mesh import DP, TP, on_shards
from kernels_pallas.quantised import Matrix
from specjax.errors import ConfigError
from specjax.layers.linear import Linear, stream_spec, sum_over_shards
from specjax.layers.mlp import FeedForward, FeedForwardConfig, MLPConfig
from specjax.layers.norm import RMSNorm, normed
from specjax.weights.sharding import Split, constrain
from specjax.weights.source import Weights
from specjax.weights.weight import Computed, Stored, StoredExperts, Weight, specs_of


@dataclass(frozen=True, kw_only=True)
class MoEConfig(FeedForwardConfig):
    """`width` is one routed expert's."""

    num_experts: int
    experts_per_token: int
    normalise: bool  # whether a token's shares sum to 1, before `scale`
    scale: float = 1.0
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    selection_bias: bool = False  # added to the scores for choosing the experts, but not for weighing them
    groups: int = 1
    groups_kept: int = 1  # a token's experts come from this many of the groups
    router_bias: bool = False
    expert_bias: bool = False
    swiglu_limit: float | None = None  # in place of `activation`, a SwiGLU whose inputs are clamped to this
    shared_width: int = 0  # of an expert that every token passes
    shared_name: str = "shared_experts"
    shared_gate: bool = False  # whether a sigmoid weighs that expert

    def __post_init__(self) -> None:
        within_reach = self.num_experts // self.groups * min(self.groups_kept, self.groups)
        if self.num_experts % self.groups or self.experts_per_token > within_reach:
            raise ConfigError(
                f"{self.num_experts} experts in {self.groups} groups cannot give each token {self.experts_per_token}"
            )

    @property
    def rule(self) -> Rule:
        return Rule(
            per_token=self.experts_per_token,
            scoring=self.scoring,
            normalise=self.normalise,
            scale=self.scale,
            groups=self.groups,
            groups_kept=self.groups_kept,
        )

    def build(self, weights: Weights, name: str, *, hidden: int) -> "MoE":
        return MoE(weights, name, self, hidden=hidden)


def _join_stacks(split: Split, shards: int, *stacks: Float[Array, "E _ *inputs"]) -> Float[Array, "E *inputs outputs"]:
    return _join(split.spec(shards), True, *stacks)


def _join_packed(split: Split, shards: int, *stacks: Array) -> Array:
    """Packed matrices stay outputs first."""
    return stacks[0] if len(stacks) == 1 else _join(split.spec(shards), False, *stacks)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _join(where: PartitionSpec, transpose: bool, *stacks: Array) -> Array:
    joined = jnp.concatenate(stacks, 1)
    return constrain(joined.swapaxes(1, -1) if transpose else joined, where)


def _share_of(pieces: int, bias: Float[Array, "E hidden"]) -> Float[Array, "E hidden"]:
    return bias / pieces


def plus(residual: Float[Array, "T hidden"] | None, y: Float[Array, "T hidden"]) -> Float[Array, "T hidden"]:
    return y if residual is None else residual + y


class RoutedExperts(nnx.Module):
    """The experts' weights. The devices form `groups`, which share out the experts, and within one split each MLP.

    Those are the devices of one data-parallel rank, or of all `ranks`.
    """

    first_products: ClassVar[tuple[str, ...]] = ("gate_proj", "up_proj")  # whose results `_activate` takes

    def __init__(self, weights: Weights, name: str, config: MoEConfig, *, hidden: int):
        self.config = config
        self.backend = weights.backend
        self.differentiable = False
        self.shards = weights.shards
        self.groups = weights.expert_groups
        self.pieces = weights.expert_pieces
        split = weights.expert_split
        self.ranks = split.ranks
        if config.num_experts % self.groups or config.width % self.pieces:
            raise ConfigError(
                f"{weights.source}: ep_size {self.groups} must divide the {config.num_experts} experts, and the "
                f"{self.pieces} devices of a group their width of {config.width}"
            )

        def stored(tensor: str, shape: tuple[int, ...], inner_axis: int) -> StoredExperts:
            pattern = f"{name}.*.{tensor}"
            return StoredExperts(
                pattern=pattern, shape=shape, count=config.num_experts, inner_axis=inner_axis, split=split
            )

        def joined(*stacks: StoredExperts) -> Weight:
            return Weight.load(weights, Computed(_join_stacks, stacks, (split, self.shards), split=split))

        def matrices(*stacks: StoredExperts) -> Weight:
            inputs = stacks[0].shape[1] // (self.pieces if stacks[0].inner_axis == 1 else 1)
            names = [stack.pattern.replace("*", str(i)) for stack in stacks for i in range(config.num_experts)]
            scheme = weights.scheme_for(names, inputs, stacked=True)
            if scheme is None:
                return joined(*stacks)
            packed = tuple(dataclasses.replace(stack, scheme=scheme) for stack in stacks)
            return Weight.load(weights, Computed(_join_packed, packed, (split, self.shards), split=split), scheme)

        first = self.first_products
        self.gate_up = matrices(*(stored(f"{part}.weight", (config.width, hidden), 0) for part in first))
        self.down = matrices(stored("down_proj.weight", (hidden, config.width), 1))
        self.biases = nnx.List[Weight]()
        if config.expert_bias:
            self.biases.append(joined(*(stored(f"{part}.bias", (config.width,), 0) for part in first)))
            # Every device that holds a part of the expert adds its share of this one.
            share = Computed(_share_of, (stored("down_proj.bias", (hidden,), 1),), (self.pieces,), split=split)
            self.biases.append(Weight.load(weights, share))

    def __call__(
        self,
        x: Float[Array, "T hidden"],
        choices: Int[Array, "T K"],
        shares: Float[Array, "T K"],
        *,
        norm: RMSNorm | None = None,
        residual: Float[Array, "T hidden"] | None = None,
        ahead: Matrix | None = None,
    ) -> Float[Array, "T hidden"]:
        """For `norm(x)`, what is left to sum over a rank's devices, plus any residual.

        If the experts span ranks, all must get here together.
        """
        if self.ranks == 1:
            return self._own_part(x, choices, shares, norm=norm, residual=residual, ahead=ahead)
        # No expert has a capacity, so a rank's padding or NaN costs the others nothing but time.
        everyone = lax.all_gather((normed(x, norm), choices, shares), DP, tiled=True)
        return plus(residual, lax.psum_scatter(self._own_part(*everyone), DP, tiled=True))

    def _own_part(
        self,
        x: Float[Array, "T hidden"],
        choices: Int[Array, "T K"],
        shares: Float[Array, "T K"],
        *,
        norm: RMSNorm | None = None,
        residual: Float[Array, "T hidden"] | None = None,
        ahead: Matrix | None = None,
    ) -> Float[Array, "T hidden"]:
        if self.groups > 1:
            split_axes = tuple(axis for axis, size in ((DP, self.ranks), (TP, self.shards)) if size > 1)
            group = lax.axis_index(split_axes) // self.pieces
            choices -= group * self.down.shape[0]
        of_norm: dict[str, Any] = {} if norm is None else {"gain": norm.weight[...], "eps": norm.eps}
        return mix_experts(
            x,
            choices,
            shares,
            weights=(self.gate_up.values, self.down.values),
            biases=tuple(bias[...] for bias in self.biases) or None,
            activate=self._activate,
            backend=self.backend,
            differentiable=self.differentiable,
            residual=residual,
            ahead=ahead,
            groups=self.groups,
            **of_norm,
        )

    def _activate(self, gate: Float[Array, "*T inner"], up: Float[Array, "*T inner"]) -> Float[Array, "*T inner"]:
        limit = self.config.swiglu_limit
        if limit is None:
            return ACTIVATIONS[self.config.activation](gate) * up
        gate = jnp.minimum(gate, limit)
        return gate * jax.nn.sigmoid(1.702 * gate) * (up.clip(-limit, limit) + 1)


class MoE(FeedForward):
    def __init__(self, weights: Weights, name: str, config: MoEConfig, *, hidden: int):
        self.config = config
        count = config.num_experts
        self.router = Linear.load(weights, f"{name}.gate", inputs=hidden, outputs=count, bias=config.router_bias)
        bias = Stored(f"{name}.gate.e_score_correction_bias", (count,), float32=True)
        self.selection_bias = nnx.data(Weight.load(weights, bias) if config.selection_bias else None)
        self.routed = self._load_experts(weights, f"{name}.experts", hidden=hidden)

        shared = MLPConfig(width=config.shared_width, activation=config.activation)
        name = f"{name}.{config.shared_name}"
        self.shared = nnx.data(shared.build(weights, name, hidden=hidden) if shared.width else None)
        gate = Linear.load(weights, f"{name}_gate", inputs=hidden, outputs=1) if config.shared_gate else None
        self.shared_gate = nnx.data(gate)

    def _load_experts(self, weights: Weights, name: str, *, hidden: int) -> RoutedExperts:
        return RoutedExperts(weights, name, self.config, hidden=hidden)

    def route(
        self, x: Float[Array, "T hidden"], norm: RMSNorm | None = None
    ) -> tuple[Int[Array, "T K"], Float[Array, "T K"]]:
        """Each token's experts, and their shares of its result."""
        bias = None if self.selection_bias is None else self.selection_bias[...]
        if self.routed.differentiable:
            return route(self.router.local(x, norm, dtype=jnp.float32), bias, self.config.rule, "reference")
        return self.router.local(x, norm, op=project_and_route, selection_bias=bias, rule=self.config.rule)

    @property
    def ahead(self) -> Matrix | None:
        """Which experts come next is not known before the router has run."""
        return self.router.ahead if self.routed.shards == 1 else None

    def __call__(
        self,
        x: Float[Array, "T hidden"],
        norm: RMSNorm,
        *,
        residual: Float[Array, "T hidden"] | None,
        sequence_parallel: bool,
        ahead: Matrix | None = None,
    ) -> Float[Array, "T hidden"]:
        """Every device of a rank has all of its tokens, so one sum joins their parts."""
        shards = self.routed.shards

        def local(own: MoE, x: Array, norm: RMSNorm, residual: Array | None, ahead: Matrix | None) -> Array:
            if shards == 1:
                return own._own_part(x, norm, residual=residual, ahead=ahead)
            if sequence_parallel:
                y = own._own_part(lax.all_gather(norm(x), TP, tiled=True), None, residual=None, ahead=ahead)
            else:
                y = own._own_part(x, norm, residual=None, ahead=ahead)
            return plus(residual, sum_over_shards(y, sequence_parallel))

        rows = stream_spec(shards, sequence_parallel)
        specs = (specs_of(self), rows, PartitionSpec(), rows, PartitionSpec())
        return on_shards(local, specs, rows)(self, x, norm, residual, ahead)

    def _own_part(
        self,
        x: Float[Array, "T hidden"],
        norm: RMSNorm | None,
        *,
        residual: Float[Array, "T hidden"] | None,
        ahead: Matrix | None,
    ) -> Float[Array, "T hidden"]:
        """One device's part of the routed and the shared experts' sum, for `norm(x)`, plus any residual."""
        if self.shared is None:
            return self.routed(x, *self.route(x, norm), norm=norm, residual=residual, ahead=ahead)
        x = normed(x, norm)
        routed = self.routed(x, *self.route(x))
        inner = self.shared.gate_up.local(x, gated=True, activation=self.shared.activation)
        if self.shared_gate is not None:
            inner *= jax.nn.sigmoid(self.shared_gate.local(x))
        return plus(residual, self.shared.down.local(inner, residual=routed, ahead=ahead))
