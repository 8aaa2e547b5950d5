"""A short comparison of each op's kernel with the reference, for a chip on which the tests have not run."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas.accept import choose, cutoffs, top_k, walk
from kernels_pallas.backend import Backend
from kernels_pallas.delta_rule import Places, Tokens, through_tiles
from kernels_pallas.experts import Rule, mix_experts, project_and_route, route, through_experts
from kernels_pallas.linear import linear, split_heads
from kernels_pallas.quantised import pack
from kernels_pallas.tree_attention import cache_shape, tree_attention

TOLERANCE = 0.03  # of the largest result: several roundings to bfloat16
NOT_PORTABLE = ("the 16-bit product", "the router", "the delta rule")  # the probes that only Hopper has a kernel for
_COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}  # which would take the longest


class Probe(NamedTuple):
    function: Callable[..., Any]  # of the operands, and a keyword `backend`
    operands: tuple[Any, ...]


def probes() -> dict[str, Probe]:
    """A small call of each op."""
    rng = np.random.default_rng(0)

    def normal(*shape: int, dtype: Any = jnp.bfloat16) -> np.ndarray:
        return rng.normal(size=shape).astype(dtype)

    def attention(cache_dtype: Any, queries: int = 5, heads: int = 8) -> Probe:
        keys, values = normal(2, 2, queries, 2, 128)
        cache = normal(*cache_shape(layers=1, pages=12, page_size=64, kv_heads=2, head_dim=128), dtype=cache_dtype)
        table = rng.permutation(12).reshape(2, 6).astype(np.int32)
        starts = rng.integers(0, 9, (2, queries), np.int32)
        scratch = (normal(2, queries, heads, 128), keys, values, rng.random((2, queries, queries)) < 0.5)
        return Probe(
            functools.partial(tree_attention, scale=0.1),
            (*scratch, cache, 0, table, starts, np.array([333, 70], np.int32)),
        )

    def packed(x: Any, codes: Any, scales: Any, *, backend: Backend) -> Any:
        return linear(x, pack("int4" if codes.dtype == jnp.int8 else "e4m3", codes, scales), backend=backend)

    def experts(x: Any, choices: Any, weights: Any, *, backend: Backend) -> Any:
        return through_experts(x, choices, weights, None, jnp.multiply, backend)

    def acceptance(logits: Any, keys: Any, tree: Any, *, backend: Backend) -> Any:
        ones = jnp.ones(len(logits))
        bounds = cutoffs(logits, ones, jnp.full(len(logits), 9), ones, 0 * ones, backend=backend)
        kept = (logits >= bounds[:, None]).sum(1)
        drawn = choose(logits, ones, bounds, keys, backend=backend)
        return kept, drawn, top_k(logits, 4, backend=backend), walk(*tree, backend=backend)

    def delta_rule() -> Probe:
        q, k, v = normal(3, 1, 64, 2, 64, dtype=np.float32) / 12
        beta, decay = rng.random((2, 1, 64, 2), np.float32)
        places = Places._make(np.array(entry, np.int32) for entry in ([0], [[1]], [[63]]))
        tokens = Tokens._make([q, k, v, beta, -0.1 * decay])
        return Probe(through_tiles, (tokens, normal(2, 2, 64, 64, dtype=np.float32), places))

    def one_token(x: Any, router: Any, weights: Any, *, backend: Backend) -> Any:
        choices, shares = project_and_route(x, router, rule=rule, backend=backend)
        return mix_experts(x, choices, shares, weights=weights, biases=None, activate=jnp.multiply, backend=backend)

    rule = Rule(per_token=4, scoring="softmax", normalise=True)
    router = functools.partial(route, bias=None, rule=rule)
    x = normal(3, 1024)
    tree = tuple(np.array([row], np.int32) for row in ([7, 9, 5, 1], [0, 8, 7, 5], [0, 0, 0, 2], 4))
    choices = rng.random((20, 4)).argsort(1)[:, :2].astype(np.int32)
    return {
        "attention": attention(jnp.bfloat16),
        "attention over FP8 pages": attention(jnp.float8_e4m3fn),
        "the 16-bit product": Probe(linear, (x, normal(1024, 128))),
        "the FP8 product": Probe(packed, (x, normal(128, 1024, dtype=jnp.float8_e4m3fn), normal(128, 1))),
        "the INT4 product": Probe(packed, (x, rng.integers(-8, 8, (128, 1024), np.int8), normal(128, 8))),
        "the rotation of heads": Probe(
            functools.partial(split_heads, heads=4), (x, normal(2, 3, 64, dtype=np.float32))
        ),
        "the experts' product": Probe(experts, (normal(20, 256), choices, (normal(4, 256, 128), normal(4, 64, 256)))),
        "the router": Probe(router, (normal(3, 64, dtype=np.float32),)),
        "the delta rule": delta_rule(),
        "sampling": Probe(acceptance, (normal(3, 5000, dtype=np.float32), rng.integers(0, 99, (3, 2), np.int32), tree)),
        "attention in prefill": attention(jnp.bfloat16, queries=64, heads=72),
        "experts in prefill": Probe(
            experts, (normal(100, 256), choices.repeat(5, 0), (normal(4, 256, 128), normal(4, 64, 256)))
        ),
        "experts for one token": Probe(
            one_token, (normal(1, 512), normal(512, 128) / 16, (normal(128, 512, 128), normal(128, 64, 512)))
        ),
    }


def _agrees(probe: Probe, backend: Backend) -> bool:
    def both(*operands: Any) -> list[list[jax.Array]]:
        return [jax.tree.leaves(probe.function(*operands, backend=name)) for name in (backend, "reference")]

    for got, wanted in zip(*jax.jit(both, compiler_options=_COMPILER_OPTIONS)(*probe.operands), strict=True):
        allowed = TOLERANCE if jnp.issubdtype(wanted.dtype, jnp.floating) else 0
        got, wanted = np.float64(got), np.float64(wanted)
        if not np.abs(got - wanted).max() <= allowed * np.abs(wanted).max():  # a NaN fails too
            return False
    return True


def first_failure(backend: Backend) -> str | None:
    """What is wrong with this backend's kernels on the default device, or None. Lack of memory is raised."""
    wanted = {name: probe for name, probe in probes().items() if backend == "gpu" or name not in NOT_PORTABLE}
    threads = 1 if backend == "tpu_interpret" else None  # the interpreter has one memory for all its kernels
    with ThreadPoolExecutor(threads) as pool:  # whose threads compile side by side, and under no mesh
        verdicts = {name: pool.submit(_agrees, probe, backend) for name, probe in wanted.items()}
    for name, verdict in verdicts.items():
        try:
            if not verdict.result():
                return f"{name} differs from the reference"
        except Exception as error:  # whatever a compiler or a driver that we have never met may raise
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            return f"{name} raised {type(error).__name__}: {str(error).strip()[:200]}"
    return None
