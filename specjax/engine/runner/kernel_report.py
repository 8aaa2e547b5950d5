"""Says which kernels each op of a pair gets."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from kernels_pallas import experts, linear
from kernels_pallas.backend import GPU_BACKENDS, Backend, Choice
from specjax.errors import ConfigError
from specjax.layers.cache import CacheConfig
from specjax.layers.kv_cache import PagedKV
from specjax.layers.linear import Linear
from specjax.layers.moe import MoEConfig, RoutedExperts
from specjax.layers.packed import shard_of
from specjax.layers.recurrent import RecurrentConfig
from specjax.step.state import Pair, init_state

_NAMES: dict[Backend, str] = {
    "gpu": "Pallas (Mosaic GPU)",
    "portable": "Pallas (portable)",
    "tpu": "Pallas (TPU)",
    "tpu_interpret": "Pallas (TPU, interpreted)",
    "reference": "the XLA reference",
}
_STRICT = ("pallas", "portable", "interpret")  # the settings under which no op may fall back to the reference


def describe_kernels(kernels: str, pair: Pair, pool: CacheConfig, reason: str | None, *, tile: int) -> str:
    """One name if all ops have the same.

    `reason` is why the pool's backend is not the best for its chip. Prompts are read in rows of `tile` tokens.
    """
    ops: dict[str, list[str]] = defaultdict(list)
    for op, (backend, objection) in dict.fromkeys(_choices(pair, pool)):
        why = objection or reason
        if backend == "reference" and kernels in _STRICT:
            raise ConfigError(f"kernels is {kernels}, but the {op} cannot use them: {why}")
        ops[f"{_NAMES[backend]} ({why})" if why else _NAMES[backend]].append(op)
    if pool.backend in GPU_BACKENDS:
        for op in _left_to_xla(pair, pool.backend, tile):
            ops["XLA"].append(op)
    if len(ops) == 1:
        return next(iter(ops))
    return "; ".join(f"{', '.join(names)}: {path}" for path, names in ops.items())


def _left_to_xla(pair: Pair, backend: Backend, tile: int) -> Iterator[str]:
    """Ops that need no kernel to be quick, so that no setting insists on one."""
    config = pair.target.config
    dtype = pair.target.stack.dtype
    if backend != "gpu" or dtype != jnp.bfloat16:
        yield "16-bit products"
    if not all(experts.routes_on_kernel(backend, moe.rule) for moe in config.parts(MoEConfig)):
        yield "the router"
    if not all(layer.has_kernel(backend, tile=tile, dtype=dtype) for layer in config.parts(RecurrentConfig)):
        yield "recurrent layers"


def _parts(tree: Any, kind: type) -> list[Any]:
    return [part for part in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kind)) if isinstance(part, kind)]


def _choices(pair: Pair, pool: CacheConfig) -> Iterator[tuple[str, Choice]]:
    state = jax.eval_shape(lambda weights: init_state(weights, pool), pair)
    for owner, part in (("target", state.cache), ("drafter", state.draft)):
        for pages in _parts(part, PagedKV):
            if pages.backend == pool.backend or pages.unsupported:  # else no kernel was wanted, as for an indexer's
                yield f"{owner}'s attention", Choice(pages.backend, pages.unsupported)
    yield "sampling", Choice(pool.backend, None)
    for routed in _parts(pair, RoutedExperts):
        weights = shard_of(routed.gate_up), shard_of(routed.down)
        yield "experts", experts.kernel_for(routed.backend, weights, routed.down.dtype)
    for product in _parts(pair, Linear):
        if product.weight.scheme:
            yield (
                "quantised weights",
                linear.kernel_for(product.backend, shard_of(product.weight), product.weight.dtype),
            )
