"""Products with packed weights for any GPU from Ampere on. `kernels_pallas.portable_product` has the kernel."""

from jaxtyping import Array, Float

from kernels_pallas import portable_product
from kernels_pallas.linear.reference import left_operand
from kernels_pallas.portable_product import unsupported
from kernels_pallas.quantised import Quantised

__all__ = ["MOST_ROWS", "product", "unsupported"]

MOST_ROWS = 192  # beyond which it pays to widen the weight once, for cuBLAS


def product(
    x: Float[Array, "T inputs"], weight: Quantised, *, gain: Float[Array, "inputs"] | None, eps: float
) -> Float[Array, "T columns"]:
    rows, factors = left_operand(x, weight, gain, eps)
    sums = portable_product.product(rows, weight, name=f"portable_linear_{weight.code}")
    return sums if factors is None else sums * factors
