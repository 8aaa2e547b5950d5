"""Attention over a paged prefix and a few scratch keys under any mask."""

from kernels_pallas.tree_attention.api import kernel_for, padded_head_dim, tree_attention, unsupported
from kernels_pallas.tree_attention.cache import cache_shape, write_cache

__all__ = ["cache_shape", "kernel_for", "padded_head_dim", "tree_attention", "unsupported", "write_cache"]
