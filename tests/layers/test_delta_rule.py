"""The gated delta rule at its real head size, against the recurrence taken a token at a time."""

import jax
import numpy as np
import pytest

from kernels_pallas.backend import native_backend
from specjax.layers import delta_net
from specjax.layers.batch import ForwardBatch
from specjax.layers.cache import CacheConfig
from specjax.layers.delta_rule import Steps, advance
from specjax.weights.source import RandomWeights

TILES, WIDTH, HEADS, SIZE = 6, 64, 2, 128


@pytest.mark.parametrize("dtype, tolerance", [("float32", 2e-5), ("bfloat16", 2**-8)])
def test_tiles_of_a_prompt_give_the_recurrence(dtype, tolerance):
    """Keys that are much alike and fade slowly make the triangular system hard. The fifth tile starts a prompt."""
    rng, shape = np.random.default_rng(0), (TILES, WIDTH, HEADS, SIZE)
    q, k, v = rng.normal(size=(3, *shape)) + rng.normal(size=SIZE)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    beta, decay = rng.uniform(size=shape[:3]), -rng.exponential(0.002, shape[:3])
    stored, continues = rng.normal(size=(TILES, HEADS, SIZE, SIZE)), np.arange(TILES) % 4 > 0

    wanted, starts, matrix = np.zeros(shape), np.zeros_like(stored), stored[0]
    for tile, token in np.ndindex(TILES, WIDTH):
        if not token:
            starts[tile] = matrix = matrix if continues[tile] else stored[tile]
        at = (tile, token)
        matrix = matrix * np.exp(decay[at])[:, None, None]
        lack = v[at] - np.einsum("hk,hkv->hv", k[at], matrix)
        matrix = matrix + np.einsum("h,hk,hv->hkv", beta[at], k[at], lack)
        wanted[at] = np.einsum("hk,hkv->hv", q[at], matrix)

    steps = Steps(np.zeros((TILES, WIDTH, 1), dtype), k, v, decay, decay)
    mask = np.broadcast_to(np.tri(WIDTH, dtype=bool), (TILES, WIDTH, WIDTH))
    out, _, began = jax.jit(advance)(stored, q=q, v=v, beta=beta, steps=steps, mask=mask, offset=0, continues=continues)
    np.testing.assert_allclose(out, wanted, atol=tolerance * abs(wanted).max())
    np.testing.assert_allclose(began, starts, atol=tolerance * abs(starts).max())


def test_the_op_for_tiles_reads_and_stores_what_the_layers_own_code_does(monkeypatch):
    """Pages end inside tiles. One prompt begins, another goes on in its second page, and the last row is padding.

    With no Hopper card, the op's reference stands for its kernel.
    """
    backend, _ = native_backend(jax.devices()[0])
    sizes = {"num_value_heads": 2, "num_key_heads": 1, "key_head_dim": 64, "value_head_dim": 64}
    config = delta_net.GatedDeltaNetConfig(conv_kernel_dim=4, **sizes)
    layer = config.build(RandomWeights("", "bfloat16", backend), inputs=64, hidden=64, eps=1e-6)
    layer.log_rate.fill(layer.log_rate[...] - 6)  # so that what is stored lasts
    rng = np.random.default_rng(0)
    pool = CacheConfig(slots=2, context_length=240, pages=7, page_size=80)
    state = layer.state_spec(pool).init(pool, layers=2)
    state = jax.tree.map(lambda x: (0.1 * rng.normal(size=x.shape)).astype(x.dtype), state)
    table = np.int32([[4, 1, 6]] * 3 + [[2, 5, 3]] * 2 + [[0, 0, 0]])
    starts, counts = np.int32([[0, 64, 128, 100, 164, 0], [64, 64, 9, 64, 40, 0]])
    batch = ForwardBatch.causal(page_table=table, starts=starts, counts=counts, width=WIDTH)
    x = rng.normal(size=(TILES * WIDTH, 64)).astype(jax.numpy.bfloat16)

    def run(takes_the_op):
        monkeypatch.setattr(delta_net, "uses_kernel", lambda *_, **__: takes_the_op)
        y, after, _ = jax.jit(lambda state: layer(x, None, batch, state=state, layer=1, pending=None))(state)
        return [np.float64(part) for part in (y[np.asarray(batch.stored).reshape(-1)], *after.memory)]

    for got, wanted in zip(run(True), run(False), strict=True):
        np.testing.assert_allclose(got, wanted, atol=2**-6 * abs(wanted).max())
