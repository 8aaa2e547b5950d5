"""Times the kernels on a Hopper GPU, at Qwen3-8B's shapes with random values.

    python scripts/bench_kernels.py [attention] [accept] [forward] [fp8] [int4] [nvfp4] [experts] [prefill]

A time is the span of a program's kernels on the card, from the profiler, so the host's dispatch is left out.
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kernels_pallas.accept import choose, cutoffs, walk
from kernels_pallas.accept.gpu_top_k import top_k
from kernels_pallas.backend import Backend, native_backend
from kernels_pallas.delta_rule import FROM_ABOVE, FROM_ZERO, Places, Tokens, through_tiles
from kernels_pallas.experts import through_experts
from kernels_pallas.linear import linear, project_qkv
from kernels_pallas.quantised import Quantised, pack
from kernels_pallas.tree_attention import cache_shape, tree_attention

LAYERS = 36
HIDDEN = 4096
INNER = 12288
HEADS = 32
KV_HEADS = 8
HEAD_DIM = 128
VOCAB = 151936
PAGES = 560
PAGE_SIZE = 64
TABLE_WIDTH = 640
REPEATS = 7
MARGIN = 0.005  # seconds around the timed runs, as the clocks of host and card differ a little


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    calls: int = 1  # of the op under test, in one run of `function`


class Context(NamedTuple):
    """The keys that the queries see."""

    mask: Array
    page_table: Array
    starts: Array
    lengths: Array


class Shared(NamedTuple):
    """What every layer of a forward pass reads."""

    gain: Array
    head_gain: Array
    rope: Array
    pool: Array
    where: Context


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _normal(shape: tuple[int, ...], scale: float, dtype: Any) -> Array:
    return (jax.random.normal(jax.random.key(0), shape) * scale).astype(dtype)


def normal(*shape: int, scale: float = 1.0, dtype: Any = jnp.bfloat16) -> Array:
    if np.prod(shape) > 2**22:
        return _normal(shape, scale, dtype)
    return jnp.asarray((np.random.default_rng(0).normal(size=shape) * scale).astype(dtype))


@functools.cache
def cache(dtype: Any = jnp.bfloat16) -> Array:
    shape = cache_shape(layers=LAYERS, pages=PAGES, page_size=PAGE_SIZE, kv_heads=KV_HEADS, head_dim=HEAD_DIM)
    return normal(*shape, dtype=dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def packed(name: str, shape: tuple[int, ...]) -> Quantised:
    """Random codes of shape [*stack, outputs, inputs]."""
    *rows, inputs = shape
    key = jax.random.key(0)

    def scales(group: int, dtype: Any, size: float) -> Array:
        return jnp.full((*rows, inputs // group), size * inputs**-0.5).astype(dtype)

    if name == "fp8":
        codes = jax.random.normal(key, shape).astype(jnp.float8_e4m3fn)
        return pack("e4m3", codes, scales(inputs, jnp.float32, 1), fp8_activations=True)
    nibbles = jax.random.bits(key, shape, jnp.uint8) & 15
    if name == "int4":
        return pack("int4", nibbles.astype(jnp.int8) - 8, scales(128, jnp.bfloat16, 0.2))
    if name == "nvfp4":
        return pack("e2m1", nibbles, scales(16, jnp.float8_e4m3fn, 300), overall=jnp.float32(1e-3))
    return pack("e2m1", nibbles, scales(32, jnp.float8_e8m0fnu, 0.3))


def context(*, batch: int, queries: int, scratch: int, length: int | None) -> Context:
    """A causal context of `length` cached tokens. With no length, the requests are tiles of one prompt."""
    mask = np.broadcast_to(np.tri(queries, scratch, scratch - queries, dtype=bool), (batch, queries, scratch))
    entries = np.arange(batch)[:, None] * ((length or 0) // PAGE_SIZE) + np.arange(TABLE_WIDTH)
    table = np.random.default_rng(0).permutation(PAGES)[entries % PAGES]
    lengths = np.full(batch, length) if length else np.arange(batch) * queries
    return Context(
        mask=jnp.asarray(mask),
        page_table=jnp.asarray(table, jnp.int32),
        starts=jnp.zeros((batch, queries), jnp.int32),
        lengths=jnp.asarray(lengths, jnp.int32),
    )


def attend(q: Array, k: Array, v: Array, *, pool: Array, layer: Any, where: Context) -> Array:
    return tree_attention(q, k, v, cache=pool, layer=layer, **where._asdict(), scale=HEAD_DIM**-0.5, backend="gpu")


def attention_cases() -> Iterator[Case]:
    def layers(q: Array, kv: Array, pool: Array, where: Context) -> Array:
        for layer in range(LAYERS):
            q = attend(q, kv, kv, pool=pool, layer=layer, where=where)
        return q

    shapes = [(1, n, n, 1024) for n in (1, 8, 16, 32)]
    shapes += [(1, 4, 20, 1024), (32, 1, 1, 1024), (32, 8, 8, 1024), (1, 1, 1, 32768)]
    for batch, queries, scratch, length in [*shapes, (32, 64, 64, None)]:
        q = normal(batch, queries, HEADS, HEAD_DIM)
        kv = normal(batch, scratch, KV_HEADS, HEAD_DIM)
        where = context(batch=batch, queries=queries, scratch=scratch, length=length)
        name = f"tree_attention B={batch} Q={queries} M={scratch} context={length or 'prefill'}"
        yield Case(name, layers, args=(q, kv, cache(), where), calls=LAYERS)
        if queries == 1 or length is None:
            yield Case(f"{name} FP8", layers, args=(q, kv, cache(jnp.float8_e4m3fn), where), calls=LAYERS)
    cudnn = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    qkv = tuple(normal(1, 2048, heads, HEAD_DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    yield Case("cuDNN, causal, 2048 tokens", cudnn, qkv)


def accept_cases() -> Iterator[Case]:
    cut, draw, follow = (functools.partial(op, backend="gpu") for op in (cutoffs, choose, walk))
    for rows in (1, 32, 256):
        logits = normal(rows, VOCAB, scale=2, dtype=jnp.float32)
        ones = np.ones(rows, np.float32)
        for k, p in ((0, 1.0), (50, 0.9), (0, 0.9)):
            options = (ones, np.full(rows, k, np.int32), p * ones, 0 * ones)
            yield Case(f"cutoffs R={rows} top_k={k} top_p={p}", cut, (logits, *options))
        for temperature in (0, 1):
            draws = (temperature * ones, -np.inf * ones, np.ones((rows, 2), np.int32))
            yield Case(f"choose R={rows} temperature={temperature}", draw, (logits, *draws))
        yield Case(f"top_k R={rows} k=8", functools.partial(top_k, k=8), (logits,))
    zeros = np.zeros((1, 8), np.int32)
    parents = np.arange(-1, 7, dtype=np.int32)[None]
    yield Case("walk, a chain of 8", follow, (zeros, zeros, parents, np.full(1, 8, np.int32)))


def forward_cases(quantised: str | None = None) -> Iterator[Case]:
    """All layers and the head, with the products on the kernel and on XLA. Attention is always the kernel.

    Quantised layers are timed only on the kernel. The head stays in bfloat16.
    """

    @functools.partial(jax.jit, static_argnums=0)
    def block(backend: Backend, x: Array, *, weights: Any, layer: Array, shared: Shared) -> Array:
        qkv, out, gate_up, down = weights
        batch, queries, _ = shared.where.mask.shape
        head_gains = (shared.head_gain, shared.head_gain)
        heads = project_qkv(x, qkv, shared.rope, heads=HEADS, gain=shared.gain, head_gains=head_gains, backend=backend)
        q, k, v = (part.reshape(batch, queries, -1, HEAD_DIM) for part in heads)
        attended = attend(q, k, v, pool=shared.pool, layer=layer, where=shared.where)
        x = linear(attended.reshape(len(x), -1), out, residual=x, backend=backend)
        inner = linear(x, gate_up, gain=shared.gain, gated=True, backend=backend)
        return linear(inner, down, residual=x, backend=backend)

    def forward(backend: Backend, x: Array, layers: list[Any], head: Array, shared: Shared) -> Array:
        for layer, weights in enumerate(layers):
            x = block(backend, x, weights=weights, layer=layer, shared=shared)
        return linear(x, head, gain=shared.gain, dtype=jnp.float32, backend=backend)

    qkv = (HEADS + 2 * KV_HEADS) * HEAD_DIM
    shapes = [(HIDDEN, qkv), (HEADS * HEAD_DIM, HIDDEN), (HIDDEN, 2 * INNER), (INNER, HIDDEN)]

    def weight(shape: tuple[int, int]) -> Array | Quantised:
        return packed(quantised, shape[::-1]) if quantised else normal(*shape, scale=shape[0] ** -0.5)

    layers = [[weight(shape) for shape in shapes] for _ in range(LAYERS)]
    head = normal(HIDDEN, VOCAB, scale=HIDDEN**-0.5)
    sizes = [(1, 1), (1, 8), (1, 32), (1, 64)]
    for batch, queries in sizes if quantised else sorted([*sizes, (1, 16), (32, 1)]):
        rows = batch * queries
        shared = Shared(
            gain=normal(HIDDEN),
            head_gain=normal(HEAD_DIM),
            rope=normal(2, rows, HEAD_DIM // 2, scale=0.7, dtype=jnp.float32),
            pool=cache(),
            where=context(batch=batch, queries=queries, scratch=queries, length=1024),
        )
        for backend in ("gpu",) if quantised else ("gpu", "reference"):
            name = f"forward {quantised or 'bfloat16'} B={batch} Q={queries} context=1024 products={backend}"
            yield Case(name, functools.partial(forward, backend), (normal(rows, HIDDEN), layers, head, shared))


def expert_cases() -> Iterator[Case]:
    """gpt-oss-120b's experts, in MXFP4."""
    experts, side, chosen = 128, 2880, 4
    count = 4  # layers, so that none is still in L2 at its next turn

    def layers(x: Array, choices: Array, stacks: list[Any]) -> Array:
        for weights in stacks:
            x = through_experts(x, choices, weights, None, lambda gate, up: jax.nn.silu(gate) * up, "gpu").sum(1)
        return x

    stacks = [[packed("mxfp4", (experts, outputs, side)) for outputs in (2 * side, side)] for _ in range(count)]
    for tokens in (1, 8, 64, 2048):
        choices = np.random.default_rng(0).random((tokens, experts)).argsort()[:, :chosen].astype(np.int32)
        yield Case(f"through_experts MXFP4 T={tokens}", layers, (normal(tokens, side), choices, stacks), calls=count)


def prefill_cases() -> Iterator[Case]:
    """One layer over 2,048 tokens: Qwen3.5-9B's delta rule, Qwen3-30B-A3B's experts, and 32 latent heads."""
    tiles = np.arange(32, dtype=np.int32)
    q, k = normal(2, 32, 64, 16, 128, scale=0.08, dtype=jnp.float16)
    rates = jnp.full((32, 64, 32), 0.5)
    tokens = Tokens(q, k, normal(32, 64, 32, 128, dtype=jnp.float16), beta=rates, decay=-0.01 * rates)
    pages = np.where(tiles % 16 == 15, tiles // 16, -1)[:, None]
    places = Places(np.where(tiles, FROM_ABOVE, FROM_ZERO), pages, ends=np.full_like(pages, 63))
    recur = functools.partial(through_tiles, backend="gpu")
    yield Case("delta_rule", recur, (tokens, normal(2, 32, 128, 128, dtype=jnp.float32), places))

    def experts(x: Array, choices: Array, weights: list[Array]) -> Array:
        return through_experts(x, choices, weights, None, lambda gate, up: jax.nn.silu(gate) * up, "gpu").sum(1)

    choices = np.random.default_rng(0).random((2048, 128)).argsort()[:, :8].astype(np.int32)
    weights = [normal(128, *sides, scale=0.02) for sides in ((2048, 1536), (768, 2048))]
    yield Case("through_experts, and their sum", experts, (normal(2048, 2048), choices, weights))

    def latents(q: Array, k: Array, pool: Array, where: Context) -> Array:
        return attend(q, k, k, pool=pool, layer=0, where=where)

    pool = normal(*cache_shape(layers=1, pages=PAGES, page_size=PAGE_SIZE, kv_heads=1, head_dim=576, planes=1))
    where = context(batch=32, queries=64, scratch=64, length=None)
    yield Case("tree_attention over latents", latents, (normal(32, 64, 32, 576), normal(32, 64, 1, 576), pool, where))


def microseconds(runs: Sequence[Callable[[], Any]]) -> list[float]:
    """The median time of each. One profile covers them all, as stopping a profile takes seconds."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for run in runs:
                jax.block_until_ready([run() for _ in range(REPEATS)])
                with jax.profiler.TraceAnnotation("timed"):
                    time.sleep(MARGIN)
                    jax.block_until_ready([run() for _ in range(REPEATS)])
                    time.sleep(MARGIN)
        trace_file = next(Path(folder).rglob("*.xplane.pb"))
        planes = list(jax.profiler.ProfileData.from_file(str(trace_file)).planes)

    kernel_spans = []
    timed_spans = []
    for plane in planes:
        for line in plane.lines:
            for event in line.events:
                if "GPU" in plane.name and "Stream" in line.name:
                    kernel_spans.append((event.start_ns, event.end_ns))
                if event.name == "timed":
                    timed_spans.append((event.start_ns, event.end_ns))
    kernels = np.array(sorted(kernel_spans))
    launched = kernels[:, 0]
    times = []
    for start, end in sorted(timed_spans):
        repeats = np.split(kernels[(start < launched) & (launched < end)], REPEATS)
        times.append(statistics.median(float(np.ptp(repeat)) for repeat in repeats) / 1e3)
    return times


def main() -> None:
    suites = {"attention": attention_cases, "accept": accept_cases, "forward": forward_cases}
    suites |= {name: functools.partial(forward_cases, name) for name in ("fp8", "int4", "nvfp4")}
    suites |= {"experts": expert_cases, "prefill": prefill_cases}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(suites)}; all by default")
    names = parser.parse_args().suites or list(suites)
    unknown = set(names) - set(suites)
    if unknown:
        parser.error(f"there is no suite {unknown.pop()}")
    device = jax.devices()[0]
    backend, _ = native_backend(device)
    if backend != "gpu":
        parser.error(f"this needs a Hopper GPU, not {device.device_kind}")

    print(f"{device.device_kind}, JAX {jax.__version__}")
    with ThreadPoolExecutor() as pool:
        cases = [case for name in names for case in suites[name]()]
        pending = [pool.submit(jax.jit(case.function).lower(*case.args).compile) for case in cases]
    runs = [functools.partial(p.result(), *jax.device_put(case.args)) for case, p in zip(cases, pending, strict=True)]
    for case, total in zip(cases, microseconds(runs), strict=True):
        print(f"{case.name:<64}{total / case.calls:9.1f} us")


if __name__ == "__main__":
    main()
