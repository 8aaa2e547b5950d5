"""Pure device code: propose, trim, verify, accept, commit and observe, once for every method.

Axis letters: B requests, N nodes, S draft steps, Q tokens in a row, T packed rows, V the target's vocabulary,
Vd a draft's, W pages in a table row (or nodes in a frontier), G key/value heads, D head size, M scratch keys.
"""
