"""Builds the engine's own programs from shapes alone, and lowers or compiles them for a topology."""

import dataclasses
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from specjax import loading
from specjax.bench import floor
from specjax.compile import costs, hlo, topology
from specjax.config.settings import Settings
from specjax.engine.runner import memory, spmd, traces
from specjax.engine.runner.device import compiler_options
from specjax.engine.runner.encoder_cache import encoder_key
from specjax.engine.runner.jobs import Key, jobs, round_keys, stage_keys
from specjax.engine.runner.plan import Plan, make_plan
from specjax.errors import ConfigError
from specjax.layers.moe import MoEConfig
from specjax.layers.packed import weight_format
from specjax.rounding import cdiv
from specjax.step.state import Pair
from specjax.weights.sharding import make_mesh
from specjax.weights.weight import weight_specs

GIB = 2**30


class _SizedStep(NamedTuple):
    name: str
    keys: list[Key]  # of the programs that it launches
    work: floor.Work


class TracedSteps(NamedTuple):
    pair: Pair
    plan: Plan
    steps: list[_SizedStep]
    programs: dict[Key, Any]  # as traced


def size(settings: Settings, name: str, context: int, *, lower_only: bool = False) -> dict[str, Any]:
    """Compiles the largest prefill, mixed pass and image, and the largest rounds of one request and a full batch.

    With `lower_only`, or without libtpu, it lowers them, and takes the planner's allowance for their scratch memory.
    """
    compiles = topology.has_compiler() and not lower_only
    sizes = {"dp": settings.dp_size, "cp": settings.cp_size, "tp": settings.tp_size}
    mesh = make_mesh(**sizes, devices=topology.devices(name)) if compiles else topology.abstract_mesh(name, **sizes)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        pair, plan, steps, traced = trace_steps(settings, mesh, topology.memory(name), context)
        lowered = {key: program.lower(lowering_platforms=("tpu",)) for key, program in traced.items()}
        rows = [_describe(step, [traced[key] for key in step.keys]) for step in steps]
        if compiles:
            pool = ThreadPoolExecutor(traces.cores())  # not in a `with`, which would have Ctrl-C wait for the compiler
            compiled = dict(zip(lowered, pool.map(_compile, lowered.values()), strict=True))
            for row, step in zip(rows, steps, strict=True):
                row |= _describe_compiled([compiled[key] for key in step.keys])
            scratch = max(row["scratch_bytes"] for row in rows)
        else:
            nodes = max(program.budget for program in (*plan.decodes, *plan.predicting))
            largest = memory.StepSizes(nodes=nodes, depth=0, chunk=plan.chunk)
            scratch = memory.scratch_bytes(settings, pair, plan.pool, largest)
        weights = memory.weight_bytes(pair)
        state = memory.state_bytes(pair, plan.pool)
        page = cdiv(memory.cache_bytes(pair, plan.pool), plan.pool.pages)
        spare = topology.memory(name) - weights - state - scratch
        return {
            "topology": name,
            "compiled": compiles,
            "devices": topology.device_count(name),
            "mesh": dict(mesh.shape),
            "kernels": plan.kernels,
            "memory_bytes": topology.memory(name),
            "weight_bytes": weights,
            "weight_format": weight_format(pair.target) or pair.target.stack.dtype.name,
            "state_bytes": state,
            "scratch_bytes": scratch,
            "kv_tokens": plan.pool.pages * plan.pool.page_size,
            "kv_tokens_that_fit": (plan.pool.pages + spare // page) * plan.pool.page_size,
            "roofline_context": min(context, plan.pool.context_length),
            "programs": rows,
        }


def trace_steps(settings: Settings, mesh: Any, device_bytes: int, context: int) -> TracedSteps:
    """`mesh` is of TPUs, with or without devices, and must be in context."""
    chip = mesh.abstract_mesh.abstract_device
    dtype = "bfloat16" if settings.dtype == "auto" else settings.dtype
    settings = dataclasses.replace(settings, load_format="dummy", dtype=dtype)
    pair = abstract_pair(settings, mesh, chip=chip)
    free = memory.Free(device_bytes, memory.weight_bytes(pair))
    if free.used >= free.total:
        sizes = "tp_size or ep_size" if pair.target.config.parts(MoEConfig) else "tp_size"
        raise ConfigError(
            f"the weights take {free.used / GIB:.1f} GiB on each device, which has {free.total / GIB:.1f}: "
            f"raise {sizes}, or choose a larger chip" + ("" if weight_format(pair.target) else " or a quantization")
        )
    plan = make_plan(settings, pair, chip, free)
    steps = _largest_steps(pair, plan, min(context, plan.pool.context_length))
    return TracedSteps(pair, plan, steps, _trace(pair, plan, mesh, {key for step in steps for key in step.keys}))


def abstract_pair(settings: Settings, mesh: Mesh | AbstractMesh, *, chip: jax.Device | None) -> Pair:
    """The pair with placed shapes for leaves. What the drafter shares with the target is still one object."""
    owners: list[int] = []

    def load() -> Pair:
        pair = loading.load_pair(settings, chip=chip)
        owners.extend(map(id, jax.tree.leaves(pair)))
        return pair

    pair = jax.eval_shape(load)
    leaves, structure = jax.tree.flatten(pair)
    placed = {
        owner: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))
        for owner, leaf, spec in zip(owners, leaves, weight_specs(pair), strict=True)
    }
    return jax.tree.unflatten(structure, [placed[owner] for owner in owners])


def _largest_steps(pair: Pair, plan: Plan, context: int) -> list[_SizedStep]:
    rows = plan.prefills[-1]
    prefill_work = floor.total(floor.prefill_work(pair, rows * plan.tile))
    steps = [_SizedStep(f"prefill of {rows * plan.tile}", [rows], prefill_work)]
    for mixed in plan.mixed[-1:]:
        mixed_work = floor.total(floor.prefill_work(pair, mixed.tokens))
        steps.append(_SizedStep(f"mixed pass of {mixed.tokens}", [mixed], mixed_work))
    for program in dict.fromkeys([plan.options(1)[0], plan.options(plan.pool.slots)[0]]):
        name = f"batch {program.batch}, {program}"
        work = floor.total(floor.round_work(pair, program.shape, program.batch, context))
        steps.append(_SizedStep(name, round_keys(plan, program), work))
    if plan.processing:
        steps.append(_SizedStep(f"{name}, processing logits", [*stage_keys(program), plan.processing[-1]], work))
    for tokens in plan.encoders[-1:]:
        steps.append(
            _SizedStep(encoder_key(tokens), [encoder_key(tokens)], floor.total(floor.encoder_work(pair, tokens)))
        )
    return steps


def _trace(pair: Pair, plan: Plan, mesh: Mesh, keys: set[Key]) -> dict[Key, Any]:
    weights = jax.tree.leaves(pair)
    state = spmd.abstract_state(pair, plan.pool)
    leaves = spmd.initial_state(pair, plan.pool, mesh).eval_shape(weights)
    sketches = (traces.sketch(pair), state)
    every = jobs(plan, sketches)
    return {key: spmd.program(every[key][0], sketches, mesh).trace(weights, leaves, *every[key][1]) for key in keys}


def _compile(lowered: Any) -> Any:
    try:
        return lowered.compile(compiler_options("tpu"))
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise ConfigError(
            "a step does not fit: lower mem_fraction_static, chunked_prefill_size or max_running_requests. "
            f"The compiler says: {str(error).splitlines()[0][:300]}"
        ) from error


def _describe(step: _SizedStep, traced: list[Any]) -> dict[str, Any]:
    chip = pltpu.get_tpu_info()
    peaks = floor.Ceilings(chip.num_cores * chip.mem_bw_bytes_per_second, chip.num_cores * chip.bf16_ops_per_second)
    found = costs.read(*(program.jaxpr.jaxpr for program in traced))
    return {
        "name": step.name,
        "scratch_bytes": None,
        "aliased_bytes": None,
        "roofline_ms": 1e3 * peaks.seconds(step.work),
        "kernels": sorted(found.kernels),
        "collectives": _listed(found.collectives),
        "scatter_indices": sum(scatter.indices for scatter in found.scatters),
        "widest_sort": max(found.sorted_widths, default=0),
        "vmem_bytes": found.vmem_bytes,
    }


def _describe_compiled(programs: list[Any]) -> dict[str, Any]:
    """What only the compiler knows, or knows better."""
    texts = [program.as_text() for program in programs]
    used = [program.memory_analysis() for program in programs]
    return {
        "scratch_bytes": max(own.temp_size_in_bytes for own in used),
        "aliased_bytes": min(own.alias_size_in_bytes for own in used),
        "kernels": sorted({kernel for text in texts for kernel in hlo.kernels(text)}),
        "collectives": _listed(sum(map(hlo.collectives, texts), Counter[hlo.Collective]())),
    }


def _listed(collectives: Counter[hlo.Collective]) -> list[dict[str, Any]]:
    exchanges = sorted(collectives.items(), key=lambda item: -item[0].bytes * item[1])
    return [collective._asdict() | {"count": count} for collective, count in exchanges]
