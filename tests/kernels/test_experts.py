"""One suite for every backend of the grouped products, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.experts import Rule, mix_experts, project_and_route, route, through_experts, uses_kernel
from tests.support.marks import exhaustive, long_to_interpret


def swiglu(gate, up):
    return jax.nn.silu(gate) * up


@pytest.mark.parametrize(
    "tokens, hidden, inner, biased, dtype",
    [
        (3, 384, 128, False, "bfloat16"),
        (50, 192, 64, True, "float16"),
        long_to_interpret(300, 256, 384, True, "bfloat16"),
        exhaustive(1, 256, 128, False, "bfloat16"),
        exhaustive(700, 320, 192, False, "float16"),
        (3, 8, 6, True, "float32"),
        long_to_interpret(300, 8, 6, False, "float32"),
    ],
)
def test_matches_a_direct_computation(tokens, hidden, inner, biased, dtype, backend):
    """Expert 0 takes every token, -1, 39 and 40 are another device's, and 38, which none takes, holds NaN."""
    rng = np.random.default_rng(0)
    shapes = [(39, hidden, 2 * inner), (39, inner, hidden)]
    weights = [(rng.normal(size=shape) * shape[1] ** -0.5).astype(jnp.dtype(dtype)) for shape in shapes]
    biases = [(biased * rng.normal(size=shape[::2])).astype(jnp.dtype(dtype)) for shape in shapes]
    x = rng.normal(size=(tokens, hidden)).astype(jnp.dtype(dtype))
    choices = np.array([[*rng.choice([-1, *range(1, 38), 39, 40], 3, replace=False), 0] for _ in range(tokens)])
    choices[0, :2] = -1, 39

    wanted = np.zeros((*choices.shape, hidden))
    for expert in range(38):
        first, second, *added = (np.float64(part[expert]) for part in (*weights, *biases))
        gate, up = np.split(np.float64(x[(choices == expert).any(1)]) @ first + added[0], 2, -1)
        wanted[choices == expert] = gate / (1 + np.exp(-gate)) * up @ second + added[1]
    weights[0][38] = weights[1][38] = np.nan
    assert uses_kernel(backend, weights[1]) == (backend in ("gpu", "portable") and dtype != "float32")
    got = jax.jit(through_experts, static_argnums=(4, 5))(
        x, choices, weights, biases if biased else None, swiglu, backend
    )
    assert got.dtype == dtype
    np.testing.assert_allclose(np.float64(got), wanted, atol=1e-4 if dtype == "float32" else 0.1)


@pytest.mark.parametrize("tokens", [5, exhaustive(150)])
def test_experts_with_no_gate(tokens, backend):
    rng = np.random.default_rng(0)
    x, up, down = (rng.normal(size=shape) * 0.1 for shape in [(tokens, 128), (4, 128, 192), (4, 192, 128)])
    x, up, down = (part.astype(jnp.bfloat16) for part in (10 * x, up, down))
    choices = np.array([rng.choice(4, 2, replace=False) for _ in x])
    inner = np.einsum("th,tkhi->tki", np.float64(x), np.float64(up)[choices]) ** 2
    got = jax.jit(through_experts, static_argnums=(4, 5))(x, choices, (up, down), None, lambda y: y * y, backend)
    np.testing.assert_allclose(np.float64(got), np.einsum("tki,tkih->tkh", inner, np.float64(down)[choices]), atol=0.1)


@pytest.mark.parametrize("lowest, highest", [exhaustive(-3, 523), exhaustive(520, 530)])
def test_hundreds_of_experts_of_which_some_or_all_are_elsewhere(lowest, highest, backend):
    """On Hopper, the first product has a single step, and each block takes a dozen jobs."""
    rng = np.random.default_rng(0)
    x, up, down = (rng.normal(size=shape) / 8 for shape in [(70, 64), (520, 64, 320), (520, 320, 64)])
    x, up, down = (part.astype(jnp.bfloat16) for part in (8 * x, up, down / 2))
    choices = np.array([rng.choice(np.arange(lowest, highest), 10, replace=False) for _ in x])
    within = choices.clip(0, 519)
    inner = np.einsum("th,tkhi->tki", np.float64(x), np.float64(up)[within]) ** 2
    wanted = np.einsum("tki,tkih->tkh", inner, np.float64(down)[within]) * (choices == within)[..., None]
    got = jax.jit(through_experts, static_argnums=(4, 5))(x, choices, (up, down), None, lambda y: y * y, backend)
    np.testing.assert_allclose(np.float64(got), wanted, atol=0.1)


@pytest.mark.parametrize("tokens", [1, exhaustive(20), exhaustive(90)])
def test_the_norm_comes_first_and_a_prefetch_changes_nothing(tokens, backend):
    rng = np.random.default_rng(0)
    shapes = [(tokens, 256), (256,), (16, 256, 128), (16, 64, 256)]
    x, gain, up, down = (rng.normal(size=shape).astype(jnp.bfloat16) for shape in shapes)
    weights = [weight.astype(jnp.bfloat16) for weight in (up / 16, down / 8)]
    logits = np.float32(rng.normal(size=(tokens, 16)))

    @jax.jit
    def run(x, gain, weights):
        choices, _ = route(logits, None, Rule(4, "softmax", True), backend)
        return through_experts(8 * x, choices, weights, None, swiglu, backend, gain=gain, eps=30.0, ahead=weights[0][0])

    choices = np.argsort(-logits)[:, :4]
    rows = 8 * np.float64(x)
    rows *= np.float64(gain) / np.sqrt((rows**2).mean(1, keepdims=True) + 30)
    gate, values = np.split(np.einsum("th,tkhi->tki", rows, np.float64(weights[0])[choices]), 2, -1)
    wanted = np.einsum("tki,tkih->tkh", gate / (1 + np.exp(-gate)) * values, np.float64(weights[1])[choices])
    np.testing.assert_allclose(np.float64(run(x, gain, weights)), wanted, atol=0.05)


@pytest.mark.parametrize(
    "chosen, hidden, extras, dtype",
    [
        ([7, 0, 3, 9, 11, 2, 5, 1], 256, False, "bfloat16"),
        exhaustive([4, -1, 12, 6, 8], 192, True, "bfloat16"),
        exhaustive([3], 128, True, "float16"),
    ],
)
def test_one_tokens_experts_are_mixed(chosen, hidden, extras, dtype, backend):
    """-1 and 12 are another device's. The extras are biases and a residual."""
    rng = np.random.default_rng(0)
    shapes = [(12, hidden, 640), (12, 320, hidden)]
    weights = [(rng.normal(size=shape) * shape[1] ** -0.5).astype(jnp.dtype(dtype)) for shape in shapes]
    biases = [(extras * rng.normal(size=shape[::2])).astype(jnp.dtype(dtype)) for shape in shapes]
    x, residual = rng.normal(size=(2, 1, hidden)).astype(jnp.dtype(dtype))
    shares = rng.uniform(0.2, 1, (1, len(chosen))).astype(np.float32)

    wanted = extras * np.float64(residual)
    for expert, share in zip(chosen, shares[0], strict=True):
        if 0 <= expert < 12:
            first, second, *added = (np.float64(part[expert]) for part in (*weights, *biases))
            gate, up = np.split(np.float64(x) @ first + added[0], 2, -1)
            wanted += share * (gate / (1 + np.exp(-gate)) * up @ second + added[1])

    @jax.jit
    def run(x, weights, biases, residual):
        options = {"biases": biases, "residual": residual} if extras else {"biases": None, "ahead": weights[0][0]}
        return mix_experts(x, jnp.array([chosen]), shares, weights=weights, activate=swiglu, backend=backend, **options)

    got = run(x, weights, biases, residual)
    assert got.dtype == dtype
    np.testing.assert_allclose(np.float64(got), wanted, atol=0.06)


@pytest.mark.parametrize(
    "tokens, hidden, experts, scoring",
    [(1, 2048, 128, "softmax"), exhaustive(50, 512, 256, "sigmoid"), exhaustive(5, 320, 128, "softmax")],
)
def test_the_routers_product_comes_first(tokens, hidden, experts, scoring, backend):
    """Small integers make the logits exact, and many of them equal. Only the sigmoid's have biases."""
    rng = np.random.default_rng(0)
    x = rng.choice([-1, 1], (tokens, hidden)).astype(jnp.bfloat16)
    weight = (rng.integers(-1, 2, (hidden, experts)) / 32).astype(jnp.bfloat16)
    is_sigmoid = scoring == "sigmoid"
    bias = (is_sigmoid * rng.integers(-8, 8, experts) / 8).astype(jnp.bfloat16)
    selection_bias = np.float32(is_sigmoid * rng.normal(size=experts))
    weights = np.exp(2 * np.float64(x) @ np.float64(weight) + np.float64(bias))
    scores = weights / (1 + weights if is_sigmoid else weights.sum(1, keepdims=True))
    best = np.argsort(-(scores + selection_bias), kind="stable")[:, :8]
    shares = np.take_along_axis(scores, best, 1)

    options = {"bias": bias, "selection_bias": selection_bias} if is_sigmoid else {}
    run = functools.partial(project_and_route, rule=Rule(8, scoring, normalise=True), eps=0.0, backend=backend)
    got = jax.jit(run)(x, weight, gain=jnp.full(hidden, 2, jnp.bfloat16), **options)
    np.testing.assert_array_equal(got[0], best)
    np.testing.assert_allclose(got[1], shares / shares.sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize("experts, scoring, normalise", [(128, "softmax", True), (40, "sigmoid", False)])
def test_route_takes_the_best_experts(experts, scoring, normalise, backend):
    """The first token's logits are all equal, and the second's NaN. Only the sigmoid's scores have a bias."""
    rng = np.random.default_rng(0)
    logits = np.float32(3 * rng.normal(size=(7, experts)))
    logits[:2] = [[0.5], [np.nan]]
    bias = np.float32(rng.normal(size=experts) - 2) if scoring == "sigmoid" else None
    weights = np.exp(np.float64(logits))
    scores = weights / (1 + weights if scoring == "sigmoid" else weights.sum(1, keepdims=True))
    best = np.argsort(-np.nan_to_num(scores if bias is None else scores + bias), kind="stable")[:, :6]
    shares = np.take_along_axis(scores, best, 1)
    shares = 2.5 * shares / (shares.sum(1, keepdims=True) if normalise else 1)

    rule = Rule(per_token=6, scoring=scoring, normalise=normalise, scale=2.5)
    got = jax.jit(route, static_argnums=(2, 3))(logits, bias, rule, backend)
    np.testing.assert_array_equal(got[0], best)
    np.testing.assert_allclose(got[1], shares, rtol=1e-5)
