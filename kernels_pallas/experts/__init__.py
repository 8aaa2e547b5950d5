"""Grouped products: each token through its chosen experts, reading no other expert's weights."""

from kernels_pallas.experts.api import kernel_for, through_experts, uses_kernel

__all__ = ["kernel_for", "through_experts", "uses_kernel"]
