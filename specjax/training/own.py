"""Trains a drafter that is defined outside the package, by its own `loss`. Its `nnx.Param`s are what trains."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.drafters import exports
from specjax.drafters.base import Drafter
from specjax.drafters.examples import Examples
from specjax.drafters.head import Head
from specjax.drafters.own import parameters
from specjax.errors import ConfigError
from specjax.models.decoder import Decoder
from specjax.step.forward import leave_the_kernels
from specjax.training.files import write_drafter
from specjax.training.objective import Batch, Frozen, Guesses, Model, Params


def check_has_loss(kind: type) -> None:
    if getattr(kind, "loss", None) in (None, Drafter.loss):
        raise ConfigError(f"{kind.__name__} must be a specjax.Drafter that defines loss(), or it cannot be trained")


@dataclass(frozen=True)
class OwnSpec:
    """A drafter without its arrays."""

    method: str
    kind: str  # the name of its class
    taps: tuple[int, ...]
    drafts: int
    dtypes: tuple[tuple[str, np.dtype], ...]  # of each parameter, which it is computed and exported in
    graph: Any  # Flax's description of the module
    structure: Any  # of its parameters and then its other arrays
    position_decay: float = 0.8

    @classmethod
    def of(cls, drafter: Drafter, drafts: int | None) -> tuple["OwnSpec", dict[str, Any]]:
        """Also its parameters by name, on the host, and its other arrays by number."""
        kind = type(drafter).__name__
        check_has_loss(type(drafter))
        named = parameters(drafter)
        if not named:
            raise ConfigError(f"{kind} has no nnx.Param, so there is nothing to train")
        for name, parameter in named.items():
            if not jnp.issubdtype(parameter.dtype, jnp.floating):
                raise ConfigError(f"{kind}.{name} is an nnx.Param of {parameter.dtype}, which has no gradient")
        if jax.tree.leaves(nnx.state(drafter, (nnx.RngState, nnx.BatchStat))):
            raise ConfigError(f"{kind} holds random keys or batch statistics, which training would not update")
        graph, trained, others = nnx.split(drafter, nnx.Param, ...)  # type: ignore[misc]
        spec = cls(
            method=drafter.name,
            kind=kind,
            taps=tuple(drafter.taps),
            drafts=drafts or drafter.shapes()[0].steps,
            dtypes=tuple((name, parameter.dtype) for name, parameter in named.items()),
            graph=graph,
            structure=jax.tree.structure((trained, others)),
        )
        tensors = {name: np.asarray(parameter[...], np.float32) for name, parameter in named.items()}
        return spec, tensors | {f"#{number}": array for number, array in enumerate(jax.tree.leaves(others))}

    def trains(self, name: str) -> bool:
        return not name.startswith("#")

    def freeze(self, target: Decoder, tensors: Mapping[str, Any]) -> Frozen:
        return Frozen(target, {name: x for name, x in tensors.items() if not self.trains(name)}, Head.of(target))

    def differentiate(self, model: Model, batch: Batch, weights: Float[Array, "R A S"]) -> tuple[Array, Params]:
        def total(params: Params) -> Array:
            losses, _ = self._loss(model._replace(params=params), batch)
            return jnp.where(weights > 0, losses * weights, 0).sum()

        return jax.value_and_grad(total)(model.params)

    def guess(self, model: Model, batch: Batch) -> Guesses:
        _, drafts = self._loss(model, batch)
        return Guesses(drafts)

    def export(self, folder: Path, tensors: Mapping[str, np.ndarray], temperatures: list[float] | None = None) -> None:
        stored = {name: tensors[name].astype(dtype) for name, dtype in self.dtypes}
        write_drafter(folder, {exports.OWN_KEY: self.kind, exports.FORMAT_KEY: exports.FORMAT_VERSION}, stored)

    def _loss(self, model: Model, batch: Batch) -> tuple[Float[Array, "R A S"], Int[Array, "R A S"]]:
        params, frozen = model
        arrays = [params[name].astype(dtype) for name, dtype in self.dtypes]
        arrays += [frozen.tensors[f"#{number}"] for number in range(len(frozen.tensors))]
        drafter = nnx.merge(self.graph, *jax.tree.unflatten(self.structure, arrays))
        leave_the_kernels(drafter)  # of a head that it has borrowed from an engine
        examples = Examples(
            tokens=batch.rows.tokens,
            positions=batch.rows.positions,
            features=batch.features.taps if self.taps else batch.features.final[..., :0],
            anchors=batch.anchors,
            drafts=self.drafts,
            final=batch.features.final,
            target_head=frozen.teacher,
        )
        result = drafter.loss(examples)
        grid = (*batch.anchors.shape, self.drafts)
        result = tuple(result) if isinstance(result, list) else result
        shapes = jax.tree.map(lambda x: list(jnp.shape(x)), result)
        if shapes != (list(grid), list(grid)) or not jnp.issubdtype(result[1].dtype, jnp.integer):
            raise ConfigError(
                f"{self.kind}.loss must return each draft's loss and its greedy token, both of the shape of "
                f"examples.labels, {list(grid)}, but it gave {shapes}"
            )
        return result
