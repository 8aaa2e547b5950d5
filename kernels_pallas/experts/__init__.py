"""Grouped products: each token through its chosen experts, reading no other expert's weights."""

from kernels_pallas.experts.api import kernel_for, mix_experts, through_experts, uses_kernel
from kernels_pallas.experts.routing import Rule, project_and_route, route, routes_on_kernel

__all__ = [
    "Rule",
    "kernel_for",
    "mix_experts",
    "project_and_route",
    "route",
    "routes_on_kernel",
    "through_experts",
    "uses_kernel",
]
