"""The public entry of the delta rule: the choice between a kernel and XLA."""

from jaxtyping import Array, Float

from kernels_pallas.backend import Backend, implementation
from kernels_pallas.delta_rule import reference
from kernels_pallas.delta_rule.reference import Places, Tokens


def uses_kernel(backend: Backend, *, width: int, key_dim: int, value_dim: int) -> bool:
    """True on "gpu" for tiles of 64 tokens, keys of 64 or 128, and values whose size is a multiple of 64."""
    return backend == "gpu" and implementation("delta_rule", "gpu").suits(width, key_dim, value_dim)


def through_tiles(
    tokens: Tokens, matrices: Float[Array, "pages H Dk Dv"], places: Places, backend: Backend
) -> tuple[Float[Array, "B Q H Dv"], Float[Array, "pages H Dk Dv"]]:
    """What each query finds in the matrix after its own token, and the pages with the matrices that `places` stores.

    A token decays the matrix S, and then adds `k (beta * (v - k S))` to it. Tiles run in order. Results and matrices
    are float32, but the kernel's products take float16 operands: they have TF32's precision, and end at 65,504.
    """
    _, width, _, key_dim = tokens.k.shape
    if uses_kernel(backend, width=width, key_dim=key_dim, value_dim=tokens.v.shape[3]):
        return implementation("delta_rule", "gpu").through_tiles(tokens, matrices, places)
    return reference.through_tiles(tokens, matrices, places)
