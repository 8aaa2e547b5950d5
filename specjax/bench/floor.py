"""The least that a round can cost: its bytes at the measured bandwidth, or its FLOPs at the measured rate."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas import mesh
from kernels_pallas.quantised import Quantised
from specjax.drafters.assistant import Assistant
from specjax.drafters.block import BlockDrafter
from specjax.drafters.dflash2 import DFlash2
from specjax.drafters.domino import Domino
from specjax.drafters.eagle import Eagle
from specjax.drafters.standalone import Standalone
from specjax.drafters.tree import Shape
from specjax.layers.attention import CachedAttention
from specjax.layers.decoder_layer import DecoderLayer
from specjax.layers.moe import MoE
from specjax.layers.recurrent import RecurrentConfig
from specjax.layers.sparse_mla import SparseMLA
from specjax.layers.stack import Stack
from specjax.step.state import Pair
from specjax.weights.sharding import shard_size
from specjax.weights.weight import Weight


class Work(NamedTuple):
    bytes: float
    flops: float


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops_per_second: float

    def seconds(self, work: Work) -> float:
        return max(work.bytes / self.bytes_per_second, work.flops / self.flops_per_second)


def measure_ceilings(dtype: np.dtype) -> Ceilings:
    """The best of several runs each, on random data far larger than any cache."""

    def best(function: Callable[..., jax.Array], *arrays: jax.Array) -> float:
        compiled = jax.jit(function)
        times = []
        for _ in range(5):
            start = time.perf_counter()
            jax.block_until_ready([compiled(*arrays) for _ in range(runs)])
            times.append((time.perf_counter() - start) / runs)
        return min(times)

    on_cpu = jax.default_backend() == "cpu"
    side = 1024 if on_cpu else 8192
    rows = 2**13 if on_cpu else 2**19
    runs = 2 if on_cpu else 4
    matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)
    data = jnp.tile(matrix.reshape(-1, 8192), (rows * 8192 // matrix.size, 1))
    # Whichever way of reading every byte is faster here: a reduction, or a product with one vector.
    read = min(best(lambda x: x.max(1), data), best(lambda x: x @ x[0], data))
    return Ceilings(data.nbytes / read, 2 * side**3 / best(lambda x: x @ x, matrix))


def _weights(module: Any, rows: float, passes: int = 1) -> Work:
    """Reading a module's weights `passes` times, for `rows` tokens in all."""
    read = flops = 0.0
    for part in jax.tree.leaves(module, is_leaf=lambda part: isinstance(part, MoE | Weight)):
        whole = _one_row(part)
        read += whole.bytes
        flops += whole.flops
        if isinstance(part, MoE):  # a pass reads the experts that some token chooses, taken to be at random
            routed = _one_row(part.routed)
            spared = 1 - part.config.experts_per_token / part.config.num_experts
            ranks = part.routed.ranks  # whose tokens all come to these experts
            read -= routed.bytes * spared ** (ranks * rows / max(passes, 1))
            flops += routed.flops * (ranks * (1 - spared) - 1)
    return Work(passes * read, rows * flops)


def _one_row(module: Any) -> Work:
    """A product of one row with each weight. FP8 by FP8 runs at twice the measured rate, so its FLOPs count half."""
    read = flops = 0.0
    for part in jax.tree.leaves(module, is_leaf=lambda part: isinstance(part, Quantised)):
        read += sum(shard_size(leaf) * leaf.dtype.itemsize for leaf in jax.tree.leaves(part))
        if isinstance(part, Quantised):
            values = shard_size(part.codes) * part.inputs / part.codes.shape[-1]
            flops += values if part.fp8_activations else 2 * values
        else:
            flops += 2 * shard_size(part)
    return Work(read, flops)


def _attention(stack: Stack, cached: float, pairs: float, context: float) -> Work:
    """Reading `cached` tokens' K/V once, for `pairs` of a query and a key."""
    read, flops = _keys_and_values(stack.layers, context)
    for indexer in stack.indexers.values():
        read += indexer.config.head_dim * stack.dtype.itemsize / stack.shards
        flops += 2 * indexer.config.num_heads * indexer.config.head_dim / stack.shards
    stripes = mesh.size(mesh.CP)
    return Work(cached * read / stripes, pairs * flops / stripes)


def _keys_and_values(layers: Iterable[DecoderLayer], context: float) -> Work:
    """For one query and one key, on average: a window or an indexer keeps few of a long `context`."""
    read = flops = 0.0
    for layer in layers:
        mixer = layer.mixer
        if isinstance(mixer, CachedAttention):
            seen = mixer.config.topk if isinstance(mixer, SparseMLA) else mixer.config.window or context
            share = min(seen / context, 1) / layer.shards
            read += share * math.prod(mixer.kv_shape) * (1 if mixer.fp8_cache else mixer.out.weight.dtype.itemsize)
            flops += share * 4 * mixer.config.num_heads * mixer.kv_shape.head_dim
    return Work(read, flops)


def round_work(pair: Pair, shape: Shape, batch: int, context: float) -> dict[str, Work]:
    """The necessary parts of a decode round, on each device."""
    target, drafter = pair
    nodes = batch * shape.nodes
    parts = {
        "target": _weights([target.stack, target.norm, target.head], nodes),
        "target KV": _attention(target.stack, batch * context, nodes * context, context),
    }
    recurrent = target.config.parts(RecurrentConfig)
    if recurrent:  # read, and written once, in float32
        values = sum(math.prod(layer.matrix_shape) for layer in recurrent) / target.stack.shards
        parts["recurrent state"] = Work(8 * batch * values, 6 * nodes * values)
    if isinstance(drafter, Assistant):
        return parts | _assistant_work(drafter, shape, batch, context)
    if isinstance(drafter, Eagle | Standalone):
        rows = batch * (1 + (shape.steps - 1) * shape.topk)
        passes = 1 if drafter.name in ("PEAGLE", "PARD") else shape.steps
        parts["draft"] = _weights([drafter.stack, drafter.head.linear], rows, passes)
    elif isinstance(drafter, BlockDrafter):
        rows = batch * drafter.layout.slots
        parts["draft"] = _weights([drafter.stack, drafter.head.linear], rows)
        parts |= _block_extras(drafter, shape, batch)
    else:
        return parts
    if not isinstance(drafter, Standalone) and drafter.fc is not None:
        parts["feature projection"] = _weights(drafter.fc, batch)
    parts["draft KV"] = _attention(drafter.stack, batch * context, rows * context, context)
    return parts


def _block_extras(drafter: BlockDrafter, shape: Shape, batch: int) -> dict[str, Work]:
    """What a method adds to DFlash. Of a table it reads only a few rows, which are left out."""
    drafts = batch * shape.steps
    if isinstance(drafter, DFlash2):
        return {
            "convolutions": _weights(drafter.convolutions, batch * drafter.layout.slots),
            "selector": _weights(drafter.selector.project, drafts),
        }
    if isinstance(drafter, Domino):
        return {"Domino head": _weights([drafter.gru, drafter.narrow, drafter.out], drafts, passes=shape.steps)}
    if drafter.markov is not None:
        return {"Markov head": _weights(drafter.markov.out, drafts, passes=shape.steps)}
    return {}


def _assistant_work(drafter: Assistant, shape: Shape, batch: int, context: float) -> dict[str, Work]:
    """Each step reads the target's cache again. With clusters, it needs only the chosen ones' rows of the head."""
    rows = batch * (1 + (shape.steps - 1) * shape.topk)
    head = _weights(drafter.head, rows, shape.steps)
    own = [drafter.narrow, drafter.layers, drafter.widen]
    if drafter.clusters is not None:
        own.append(drafter.clusters.centroids)
        head = Work(*(part * drafter.clusters.kept / drafter.clusters.centroids.outputs for part in head))
    read, flops = _keys_and_values(drafter.layers, context)
    stripe = context / mesh.size(mesh.CP)
    return {
        "draft": _weights(own, rows, shape.steps),
        "draft head": head,
        "draft KV": Work(shape.steps * batch * stripe * read, rows * stripe * flops),
    }


def prefill_work(pair: Pair, tokens: int) -> dict[str, Work]:
    target = pair.target
    return {
        "target": _weights(target.stack, tokens),
        "head": _weights(target.head, 1),
        "attention": _attention(target.stack, tokens, tokens * (tokens + 1) / 2, tokens),
    }


def encoder_work(pair: Pair, tokens: int) -> dict[str, Work]:
    """The layers of every encoder, for one image."""
    parts = {}
    for number, encoder in enumerate(pair.encoders):
        config = encoder.config
        patches = tokens * config.merge**2
        in_window = min((config.window * config.merge) ** 2, patches) if config.window else patches
        keys = sum(patches if whole else in_window for whole in config.whole)
        own = patches / mesh.size(mesh.TP)
        parts[f"encoder {number}"] = _weights(encoder.layers, own)
        parts[f"attention {number}"] = Work(0, 4 * own * keys * config.width)
    return parts


def total(parts: dict[str, Work]) -> Work:
    return Work(*map(sum, zip(*parts.values(), strict=True)))
