"""Sizes the cache from the memory that each device has left."""

import dataclasses
import math
from fractions import Fraction
from typing import NamedTuple

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils

from kernels_pallas.mesh import size
from specjax.config.settings import Settings
from specjax.engine.runner.spmd import abstract_state, state_specs
from specjax.errors import ConfigError
from specjax.layers.cache import CacheConfig
from specjax.layers.moe import MoEConfig
from specjax.layers.packed import weight_format
from specjax.layers.recurrent import RecurrentConfig
from specjax.rounding import cdiv
from specjax.step.held import StagedCacheConfig
from specjax.step.state import Pair
from specjax.weights.sharding import shard_size

SMALLER_STEPS = "lower max_running_requests or chunked_prefill_size"

_HOST_CACHE = 3 * 2**30  # bytes of KV cache on a CPU, unless more is asked for
_SLACK = 2**28  # bytes beside a program's own figure, for its inputs
_LEAST_SCRATCH = 2**31  # bytes allowed for any step, however small
_USEFUL_TOKENS = 4096  # that a refusal's advice must make room for
_FREED_BY_SMALL_STEPS = 0.5  # of what grows with the batch and the chunk
_FREED_BY_QUANTISING = {"fp8": 0.48, "int4": 0.72}  # of the layers' matrices
_ROOM_FOR_MANY = 16 * 2**30  # bytes beside the weights. With less, a full batch of 256 would starve the cache
_REMEMBERED = 8  # full batches that the prefix cache may hold on an accelerator
_WINDOWS_KEPT = Fraction(1, 16)  # of the cached tokens, those that sliding layers keep for later prompts to go on from
_WINDOWS_AT_MOST = Fraction(7, 8)  # of the tokens that would fit with all layers alike


class Free(NamedTuple):
    """One device's memory, in bytes, once the weights are loaded."""

    total: int
    used: int
    host: bool = False  # whether it is the host's, which is shared with others
    scratch: int = 0  # what the largest program is known to need beside the weights and the state


def weight_bytes(pair: Pair) -> int:
    """On each device."""
    leaves = {id(leaf): leaf for leaf in jax.tree.leaves(pair)}.values()
    return sum(map(_shard_bytes, leaves))


def _shard_bytes(weight: jax.Array) -> int:
    return shard_size(weight) * weight.dtype.itemsize


def state_bytes(pair: Pair, pool: CacheConfig) -> int:
    """On each device."""
    state = abstract_state(pair, pool)
    arrays = zip(jax.tree.leaves(state), state_specs(state), strict=True)
    return sum(x.size * x.dtype.itemsize // math.prod(map(size, filter(None, spec))) for x, spec in arrays)


def cache_bytes(pair: Pair, pool: CacheConfig) -> int:
    """The part of `state_bytes` that the pages take."""
    twice = dataclasses.replace(pool, pages=2 * pool.pages, window_pages=2 * pool.window_pages)
    return state_bytes(pair, twice) - state_bytes(pair, pool)


def measure(pair: Pair) -> Free:
    """Of the fullest device that this host has in the mesh."""
    mesh = jax.sharding.get_mesh()
    devices = jax.local_devices()[:1] if mesh.empty else mesh.local_devices
    stats = list(filter(None, (device.memory_stats() for device in devices)))
    if stats:
        return Free(min(s["bytes_limit"] for s in stats), max(s["bytes_in_use"] for s in stats))
    used = weight_bytes(pair)
    return Free(psutil.virtual_memory().available // len(devices) + used, used, host=True)


def default_slots(free: Free) -> int:
    """On an accelerator."""
    return _least_of_all_hosts(256 if free.total - free.used >= _ROOM_FOR_MANY else 48)


def with_scratch_if_short(pair: Pair, pool: CacheConfig, free: Free, program_bytes: int) -> Free | None:
    """None if this pool leaves every host room for its largest program. Otherwise, what to plan with instead."""
    if free.host:
        return None
    gaps = max(map(_shard_bytes, jax.tree.leaves(pair)))  # that loading leaves among the weights, and no step can use
    scratch = program_bytes + gaps + _SLACK
    is_enough = free.used + state_bytes(pair, pool) + scratch <= free.total
    return None if _least_of_all_hosts(is_enough) else free._replace(scratch=scratch)


class StepSizes(NamedTuple):
    """The most that one step does."""

    nodes: int  # verified in the whole batch
    depth: int  # of a tree
    chunk: int  # prompt tokens read


def pool(settings: Settings, pair: Pair, sketch: CacheConfig, *, step: StepSizes, memory: Free) -> CacheConfig:
    """`sketch` with as many pages as were asked for, or as fit beside the weights and a step's scratch memory."""
    with_one_page = state_bytes(pair, dataclasses.replace(sketch, pages=1))
    page_bytes = state_bytes(pair, dataclasses.replace(sketch, pages=2)) - with_one_page
    fraction = settings.mem_fraction_static
    scratch = max(scratch_bytes(settings, pair, sketch, step), memory.scratch)
    if memory.host:
        scratch //= 4
    limit = min(memory.total * fraction, memory.total - memory.scratch) if fraction else memory.total - scratch
    fit = _least_of_all_hosts(max(math.floor((limit - memory.used - with_one_page) / page_bytes) + 1, 0))
    useful = sketch.slots * sketch.table_width
    if not memory.host and not settings.disable_radix_cache:
        useful *= _REMEMBERED

    wanted = settings.max_total_tokens
    if wanted:
        if wanted < sketch.page_size:
            raise ConfigError(f"max_total_tokens {wanted} is less than one page; page_size is {sketch.page_size}")
        useful = wanted // sketch.page_size
    else:
        # Rounded down, so that a few bytes more or less do not change the shapes and miss the compilation cache.
        fit -= fit % (1 << max(fit.bit_length() - 7, 0))
        if memory.host and not fraction:
            fit = min(fit, max(min(_HOST_CACHE // page_bytes, fit // 2), 1))
    made = dataclasses.replace(sketch, pages=min(fit, useful))
    window = max(filter(None, pair.target.config.windows), default=0)
    if 0 < window < sketch.context_length:
        apart = dataclasses.replace(sketch, window=window, window_pages=1)
        sliding_bytes = state_bytes(pair, dataclasses.replace(apart, window_pages=2)) - state_bytes(pair, apart)
        two_pools = _with_windows(
            apart,
            fit=fit,
            most=useful,
            sliding=Fraction(sliding_bytes, page_bytes),
            ahead=2 * step.depth + 3,  # the host reserves for two rounds, from the root that it knows of
            chunk=step.chunk,
            kept=0 if settings.disable_radix_cache else _WINDOWS_KEPT,
        )
        made = two_pools or made
    if made.pages < (useful if wanted else 1):
        needed = min(useful, cdiv(_USEFUL_TOKENS, sketch.page_size)) * page_bytes + with_one_page - page_bytes
        short = memory.used + needed - (memory.total - scratch)
        if wanted and fit:
            advice = f"lower max_total_tokens from {wanted}"
            if memory.scratch or not fraction:
                advice += f", or {SMALLER_STEPS}"
        elif fraction and short <= 0:
            advice = "raise mem_fraction_static, or leave it unset"
        else:
            advice = _remedies(pair, short, of_steps=scratch - _LEAST_SCRATCH + with_one_page)
            advice += ", with mem_fraction_static unset" if fraction else ""
        sizes = f"{memory.used / 2**30:.1f} of {memory.total / 2**30:.1f} GiB"
        raise ConfigError(
            f"the weights ({sizes}) leave memory for {made.pages * sketch.page_size} cached tokens: {advice}"
        )
    return made


def _remedies(pair: Pair, short: float, *, of_steps: int) -> str:
    """Only those that would free `short` bytes. `of_steps` is what grows with the batch and the chunk."""
    remedies = [SMALLER_STEPS] if short <= _FREED_BY_SMALL_STEPS * of_steps else []
    if not weight_format(pair.target):
        matrices = sum(_shard_bytes(leaf) for leaf in jax.tree.leaves(pair.target.stack) if leaf.ndim > 1)
        enough = [name for name, share in _FREED_BY_QUANTISING.items() if short <= share * matrices]
        remedies += [f"set quantization to {name}" for name in enough[:1]]
    return ", or ".join([*remedies, "split the model over more devices with tp_size"])


def scratch_bytes(settings: Settings, pair: Pair, sketch: CacheConfig, step: StepSizes) -> int:
    """An allowance for what a step holds besides the weights and the state, counted in float32."""
    config = pair.target.config
    logits = step.nodes * config.vocab_size
    if not settings.speculative_use_rejection_sampling:
        logits //= settings.tp_size  # a whole batch's are never gathered
    if isinstance(sketch, StagedCacheConfig) and not settings.disable_logit_features:
        logits = max(logits, 2 * sketch.mask_rows * config.vocab_size)  # processing takes more copies, of fewer rows
    values = step.chunk * config.intermediate_size * 4
    recurrent = config.parts(RecurrentConfig)
    if recurrent:  # a tile's work, or what each node holds in each layer until the commit
        values = max(values, recurrent[0].channels * max(step.chunk * 10, step.nodes * len(recurrent) * 2))
    scratch = 4 * (logits * 3 + values // settings.tp_size) + _LEAST_SCRATCH
    experts = config.parts(MoEConfig)
    if experts and settings.ep_size > settings.tp_size:  # a row for each choice of each rank's tokens
        rows = settings.dp_size * max(step.chunk, step.nodes) * experts[0].experts_per_token
        scratch += 4 * rows * (config.hidden_size + 2 * experts[0].width)
    return max([scratch, *(encoder.scratch(sketch.image_rows - step.chunk) + 2**30 for encoder in pair.encoders)])


def _least_of_all_hosts(count: int) -> int:
    """Every host must compile the same shapes."""
    if jax.process_count() == 1:
        return count
    with jax.set_mesh(None):
        return int(multihost_utils.process_allgather(np.int32(min(count, 2**31 - 1))).min())


def _with_windows(
    sketch: CacheConfig, *, fit: int, most: int, sliding: Fraction, ahead: int, chunk: int, kept: Fraction | int
) -> CacheConfig | None:
    """Shares the memory of `fit` whole pages between two pools, unless that saves nothing.

    The sliding layers are the share `sliding` of a whole page. They get a window for each slot and a chunk, and
    `kept` pages for each of the other pool's, of which there are at most `most`.
    """
    rest = 1 - sliding
    running = 1 + sketch.slots * sketch.window_span(ahead) + cdiv(chunk, sketch.page_size)
    pages = most
    if rest:  # where the windows would take nearly all, requests wait for them as they do for other pages
        roomy = (fit - sliding * running) / (rest + sliding * kept)
        pages = min(math.floor(max(roomy, (fit - sliding * fit * _WINDOWS_AT_MOST) / rest)), most)
    windows = math.floor(min(running + pages * kept, (fit - rest * pages) / sliding))
    pays = sketch.window_span(max(ahead, chunk)) < windows < pages
    return dataclasses.replace(sketch, pages=pages, window_pages=windows) if pays else None
