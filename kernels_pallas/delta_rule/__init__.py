"""The gated delta rule over the tiles of prompts, from and to matrices that lie in pages."""

from kernels_pallas.delta_rule.api import through_tiles, uses_kernel
from kernels_pallas.delta_rule.reference import FROM_ABOVE, FROM_ZERO, Places, Tokens

__all__ = ["FROM_ABOVE", "FROM_ZERO", "Places", "Tokens", "through_tiles", "uses_kernel"]
