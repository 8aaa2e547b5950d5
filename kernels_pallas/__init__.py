"""Pallas kernels for speculative decoding. Each op has an XLA reference and a GPU kernel.
Attention and acceptance have a TPU kernel too.

Axis letters: B requests, Q queries, M scratch keys, N nodes, R rows of logits, V vocabulary,
H query heads, G key/value heads, D head size, L layers, P page size, W pages in a table row.
"""
