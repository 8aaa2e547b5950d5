"""The low-rank product that each row of a `linear` may add, from an adapter of its own choice, as in LoRA.

Launches are what this costs on a GPU. So one launch takes each row down to its rank, and the product's own kernel
takes it up again. In XLA every row meets every adapter, and keeps the result of its own.
"""

import functools
import itertools
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class LowRank:
    """S adapters of a weight whose columns are P projections side by side. Each projection has factors of its own."""

    down: Float[Array, "S P rank inputs"]
    up: Float[Array, "S rank columns"]
    ids: Int[Array, "T"]  # each row's adapter, counted from 1; 0 for none
    widths: tuple[int, ...] = field(metadata={"static": True})  # of the projections

    @property
    def edges(self) -> list[int]:
        """The first column of each projection but the first."""
        return list(itertools.accumulate(self.widths[:-1]))

    def product(self, x: Float[Array, "T inputs"]) -> Float[Array, "T columns"]:
        """In float32."""
        precision = "highest" if x.dtype == jnp.float32 else None
        multiply = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
        is_own = self.ids[:, None] == 1 + jnp.arange(len(self.down))
        low = jnp.where(is_own[..., None, None], multiply("ti,spri->tspr", x, self.down), 0).astype(x.dtype)
        ups = jnp.split(self.up, self.edges, 2)
        return jnp.concatenate([multiply("tsr,src->tc", low[:, :, part], up) for part, up in enumerate(ups)], 1)
