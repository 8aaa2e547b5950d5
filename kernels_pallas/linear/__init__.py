"""Matrix products for few rows, with the norm before them and the elementwise work after them."""

from kernels_pallas.linear.api import kernel_for, linear, project_qkv
from kernels_pallas.linear.heads import split_heads
from kernels_pallas.linear.low_rank import LowRank
from kernels_pallas.linear.reference import ACTIVATIONS, Activation

__all__ = ["ACTIVATIONS", "Activation", "LowRank", "kernel_for", "linear", "project_qkv", "split_heads"]
