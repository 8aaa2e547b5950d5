"""The delta rule over tiles, on every backend, against the recurrence in NumPy and float64."""

import jax
import numpy as np
import pytest

from kernels_pallas.delta_rule import FROM_ABOVE, FROM_ZERO, Places, Tokens, through_tiles, uses_kernel
from tests.support.marks import exhaustive

WIDTH, HEADS, KEY_HEADS, PAGES = 64, 4, 2, 7
# Three tiles from nothing, of which the second ends a page; two from page 5, which they advance; and one of padding.
PLACES = Places(
    sources=np.int32([FROM_ZERO, FROM_ABOVE, FROM_ABOVE, 5, FROM_ABOVE, FROM_ZERO]),
    pages=np.int32([[-1, -1], [3, -1], [1, -1], [-1, -1], [5, 2], [-1, -1]]),
    ends=np.int32([[63, 63], [63, 63], [0, 0], [63, 63], [20, 50], [-1, -1]]),
)


def recurrence(tokens, matrices):
    out, stored, matrix = np.zeros(tokens.v.shape), np.float64(matrices), None
    for tile, (source, pages, ends) in enumerate(zip(*PLACES, strict=True)):
        if source != FROM_ABOVE:
            matrix = np.zeros(stored.shape[1:]) if source == FROM_ZERO else stored[source]
        for token in range(WIDTH):
            q, k, v, beta, decay = (field[tile, token] for field in tokens)
            q, k = (x.repeat(HEADS // KEY_HEADS, 0) for x in (q, k))
            matrix = matrix * np.exp(decay)[:, None, None]
            matrix = matrix + np.einsum("h,hk,hv->hkv", beta, k, v - np.einsum("hk,hkv->hv", k, matrix))
            out[tile, token] = np.einsum("hk,hkv->hv", q, matrix)
            stored[pages[(pages >= 0) & (ends == token)]] = matrix
    return out, stored


@pytest.mark.parametrize("key_dim, value_dim, fading", [(128, 128, 0.002), exhaustive(64, 192, 3.0)])
def test_matches_the_recurrence(key_dim, value_dim, fading, backend):
    """Keys that are much alike and fade slowly make the triangular system hard. Pages 0 and 6 hold NaN."""
    rng = np.random.default_rng(0)
    rows = (len(PLACES.sources), WIDTH)
    q, k = rng.normal(size=(2, *rows, KEY_HEADS, key_dim)) + rng.normal(size=key_dim)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    v = rng.normal(size=(*rows, HEADS, value_dim))
    tokens = Tokens(q, k, v, beta=rng.uniform(size=(*rows, HEADS)), decay=-rng.exponential(fading, (*rows, HEADS)))
    matrices = np.float32(rng.normal(size=(PAGES, HEADS, key_dim, value_dim)))
    matrices[[0, 6]] = np.nan

    on_kernel = uses_kernel(backend, width=WIDTH, key_dim=key_dim, value_dim=value_dim)
    assert on_kernel == (backend == "gpu")
    got = jax.jit(through_tiles, static_argnums=3)(tokens, matrices, PLACES, backend)
    for own, wanted in zip(got, recurrence(tokens, matrices), strict=True):
        np.testing.assert_allclose(own, wanted, atol=(2**-8 if on_kernel else 2e-5) * np.nanmax(abs(wanted)))
