"""Acceptance by shared noise: pick the target's token at each node, then walk down the tree."""

from kernels_pallas.accept.api import choose, cutoffs, largest, top_k, walk
from kernels_pallas.accept.noise import gumbel, mix, uniform

__all__ = ["choose", "cutoffs", "gumbel", "largest", "mix", "top_k", "uniform", "walk"]
