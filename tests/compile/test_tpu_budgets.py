"""The engine's own steps, lowered for TPUs at real widths and with few layers, and held to budgets."""

import json
import math
import os
import subprocess
import sys

import jax
import pytest

from kernels_pallas.tpu_core import VMEM_BYTES
from specjax.compile import costs, topology
from specjax.compile.shapes import with_shapes
from specjax.compile.sizing import trace_steps
from specjax.config.settings import Settings
from specjax.engine.runner import spmd
from specjax.engine.runner.menu import Processing
from specjax.layers.kv_cache import PagedKV
from specjax.layers.moe import MoEConfig
from tests.compile.test_tpu_programs import DEEPSEEK, FAMILIES, shallow
from tests.models.vision.test_meshes import PUBLISHED
from tests.support.marks import exhaustive

pytestmark = pytest.mark.slow

EXPERTS = {"experts_gather", "experts_up", "experts_down"}
WIDEST_SORT = 2048  # a tree's candidates or a batch's nodes. The narrowest shard of a vocabulary here has 4,000
INDEXER = {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
INDEXED = FAMILIES["deepseek-v3"] | INDEXER | {"model_type": "deepseek_v32"}


def settings_of(name, folder, **options):
    if name in ("llama-70b-eagle3", "qwen3-8b-dspark"):
        file, config = shallow(name, folder, 4 if "eagle" in name else 2)
        named = Settings.from_dict({key: value for key, value in config.items() if key not in ("version", "shapes")})
        return with_shapes(Settings.from_dict(vars(named) | options), str(file), named, folder)
    config = (FAMILIES | PUBLISHED | {"deepseek-v3.2": INDEXED})[name] | {"num_hidden_layers": 2}
    if name in PUBLISHED:
        (folder / "preprocessor_config.json").write_text(json.dumps({"max_pixels": 2**20}))
    if name == "deepseek-v3":
        config["quantization_config"] = DEEPSEEK["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    return Settings(model_path=str(folder), **{"context_length": 8192} | options)


def over_budget(settings, chips):
    """What the largest steps do that they should not, and the kernels of each step."""
    mesh = topology.abstract_mesh(chips, dp=settings.dp_size, cp=settings.cp_size, tp=settings.tp_size)
    with jax.sharding.use_abstract_mesh(mesh):
        pair, plan, steps, programs = trace_steps(settings, mesh, topology.memory(chips), 1024)
        for program in programs.values():
            program.lower(lowering_platforms=("tpu",))
        parts = jax.tree.leaves(spmd.abstract_state(pair, plan.pool), is_leaf=lambda part: isinstance(part, PagedKV))
    caches = {part.data.size // part.shards // part.cp_size for part in parts if isinstance(part, PagedKV)}
    tokens = max(plan.chunk, plan.pool.slots * plan.pool.tree_nodes)
    faults = set()
    for key, program in programs.items():
        found = costs.read(program.jaxpr.jaxpr)
        if any(math.prod(scatter.into) in caches for scatter in found.scatters):
            faults.add("a scatter into the cache")
        # Penalties tally a request's history with one, in a loop that runs only if a request has them.
        others = [scatter for scatter in found.scatters if scatter.into[1:] != (pair.target.config.vocab_size,)]
        if not isinstance(key, Processing) and sum(scatter.indices for scatter in others) > 4 * tokens:
            faults.add("more scatter indices than a few a token")
        if max(found.sorted_widths, default=0) > WIDEST_SORT:
            faults.add("a wide sort")
        if found.vmem_bytes > 2 * VMEM_BYTES // 3:
            faults.add("no room in VMEM for what a kernel computes")
    if pair.target.config.parts(MoEConfig):
        faults |= expert_faults(programs[plan.prefills[-1]], pair.target.config, settings, plan.chunk)
    kernels = {step.name: costs.read(*(programs[key].jaxpr.jaxpr for key in step.keys)).kernels for step in steps}
    return faults, kernels


def expert_faults(prefill, config, settings, chunk):
    """Only kernels whose grids end at run time may have a row for every choice."""
    tokens = chunk * (settings.dp_size if settings.ep_size > settings.tp_size else 1)
    every_choice = tokens * config.parts(MoEConfig)[0].experts_per_token * config.hidden_size
    faults = set()
    for operation in costs.operations(prefill.jaxpr.jaxpr):
        name = operation.params.get("name")
        if operation.primitive.name == "pallas_call":
            if name in EXPERTS and not operation.params["grid_mapping"].num_dynamic_grid_bounds:
                faults.add("an expert kernel that visits every tile")
        elif operation.primitive.name in ("gather", "dot_general", "ragged_dot_general"):
            result = operation.outvars[0].aval
            if result.shape[-1:] == (config.hidden_size,) and result.size >= every_choice:
                faults.add("a row for every choice")
    return faults


CHAIN = {"speculative_num_steps": 3, "disable_logit_features": True, "max_running_requests": 48}
POD = {"tp_size": 4, "dp_size": 16, "ep_size": 64, "chunked_prefill_size": 256}
MTP = CHAIN | {"speculative_algorithm": "NEXTN"}
NGRAM = CHAIN | {"speculative_algorithm": "NGRAM"}


@pytest.mark.parametrize(
    "name, chips, options, kernels",
    [
        ("llama-70b-eagle3", "v6e:4x8", {"dp_size": 4, "max_running_requests": 48}, set()),
        ("deepseek-v3", "v5p:4x4x4", MTP | POD, EXPERTS | {"product_e4m3"}),
        ("qwen3-moe", "tpu7x:2x2x1", NGRAM | {"tp_size": 4, "cp_size": 2, "kv_cache_dtype": "fp8"}, EXPERTS),
        exhaustive("deepseek-v3.2", "v5p:2x2x2", MTP | {"tp_size": 4, "cp_size": 2, "context_length": 65536}, EXPERTS),
        exhaustive("qwen3-8b-dspark", "v5e:1x1", {"tp_size": 1, "quantization": "int4"}, {"product_int4"}),
        exhaustive("qwen3-8b-dspark", "v5p:2x2x1", {"tp_size": 2, "dp_size": 2, "quantization": "fp8"}, set()),
        exhaustive("gpt-oss", "v6e:2x2", NGRAM | {"tp_size": 4, "ep_size": 4, "quantization": "int8"}, EXPERTS),
        exhaustive("glm4-moe", "v5e:2x2", MTP | {"tp_size": 2, "quantization": "int4"}, EXPERTS),
        exhaustive("qwen3-next", "v6e:2x4", MTP | {"tp_size": 4, "dp_size": 2, "ep_size": 2}, EXPERTS),
        exhaustive("qwen3-vl", "v6e:2x2", NGRAM | {"tp_size": 2, "dp_size": 2}, set()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_steps_lower_within_their_budgets(name, chips, options, kernels, tmp_path):
    faults, found = over_budget(settings_of(name, tmp_path, **options), chips)
    assert not faults
    assert any(step.startswith("mixed pass") for step in found)
    for step, own in found.items():
        assert kernels | {"tree_attention", "write_cache", "choose"} <= set(own) or step.startswith("image"), step


def test_the_reference_is_over_every_budget(tmp_path):
    options = NGRAM | {"kernels": "reference", "max_running_requests": 1, "chunked_prefill_size": 64}
    faults, _ = over_budget(settings_of("qwen3-moe", tmp_path, **options), "v6e:1x1")
    assert faults == {
        "a scatter into the cache",
        "more scatter indices than a few a token",
        "a wide sort",
        "a row for every choice",
    }


def test_the_command_says_that_it_only_lowered(tmp_path):
    small = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 256, "mask_token_id": 0}
    file, _ = shallow("qwen3-8b-dspark", tmp_path, 2, **small)

    def run(flags):
        command = [sys.executable, "-m", "specjax.compile", "--config", str(file), "--lower-only", *flags.split()]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})

    assert "need 8 devices, but there are 4" in run("--topology v6e:2x2 --tp 8").stderr
    sizes = "--max-running-requests 1 --chunked-prefill-size 64 --speculative-num-steps 3 --disable-logit-features"
    done = run(f"--topology v6e:2x2 --tp 2 --dp 2 {sizes} --json {tmp_path}/sized.json")
    assert done.returncode == 0, done.stderr
    assert "only LOWERED" in done.stdout and "estimates" in done.stdout
    report = json.loads((tmp_path / "sized.json").read_text())
    assert report["compiled"] is False and report["programs"][0]["scratch_bytes"] is None
    token = 3 * 2 * 4 * 128 * 2  # bytes on a device: layers, keys and values, heads, their size, bfloat16
    room = report["memory_bytes"] - report["scratch_bytes"]
    assert report["kv_tokens_that_fit"] == pytest.approx(room / token, rel=0.01)
