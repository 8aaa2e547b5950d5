"""The engine's own steps, compiled for real TPU topologies at real widths and with few layers."""

import json
import math
import os
import re
import subprocess
import sys

import pytest
import yaml

from kernels_pallas.accept.sharded import CANDIDATES
from specjax.bench.shapes import TARGETS
from specjax.compile import hlo
from specjax.compile.shapes import with_shapes
from specjax.compile.sizing import size
from specjax.config.settings import Settings
from tests.support.collectives import sides
from tests.support.marks import exhaustive
from tests.support.paths import ROOT
from tests.support.tpu_topology import need_libtpu

CONFIGS = ROOT / "configs"
TILE = 64


def shallow(name, folder, layers, **target):
    """A copy of a config file with few layers: the draft has one."""
    config = yaml.safe_load((CONFIGS / f"{name}.yaml").read_text())
    shapes = config["shapes"]
    shapes["target"] = shapes["target"] | {"num_hidden_layers": layers} | target
    shapes["draft"] = shapes["draft"] | {"num_hidden_layers": 1} | target
    if "target_layer_ids" in shapes["draft"]:
        shapes["draft"]["target_layer_ids"] = [0]
    (file := folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return file, config


def sized(file, config, topology, **options):
    need_libtpu()
    named = Settings.from_dict({key: value for key, value in config.items() if key not in ("version", "shapes")})
    settings = Settings.from_dict(vars(named) | options)
    return size(with_shapes(settings, str(file), named, file.parent), topology, 1024)


TREE = {"speculative_num_steps": 4, "speculative_eagle_topk": 4, "speculative_num_draft_tokens": 16}
CHAIN = {"speculative_num_steps": 7, "speculative_num_draft_tokens": 8}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, topology, options, layers, vocab",
    [
        ("qwen3-8b-dspark", "v5e:2x2", CHAIN | {"tp_size": 4}, 2, 151937),
        ("qwen3-8b-dspark", "v6e:2x4", TREE | {"tp_size": 4, "dp_size": 2}, 3, 151936),
        ("qwen3-8b-dspark", "v5p:2x2x1", CHAIN | {"tp_size": 2, "cp_size": 2}, 2, 151936),
        ("qwen3-8b-dspark", "tpu7x:2x2x1", CHAIN | {"tp_size": 8}, 2, 151936),
        ("llama-70b-eagle3", "v6e:4x8", TREE | {"tp_size": 16, "dp_size": 2}, 4, 128256),
    ],
    ids=["v5e", "v6e", "v5p", "tpu7x", "v6e-pod"],
)
def test_the_steps_compile_and_move_only_activations(name, topology, options, layers, vocab, tmp_path):
    file, config = shallow(name, tmp_path, layers, vocab_size=vocab)
    sizes = {"max_running_requests": 1, "chunked_prefill_size": TILE, "disable_logit_features": True}
    report = sized(file, config, topology, **sizes, **options)
    prefill, decode = report["programs"]
    assert report["kernels"] == "Pallas (TPU)"
    assert {"tree_attention", "choose"} <= set(prefill["kernels"])
    assert {"tree_attention", "choose", "walk"} <= set(decode["kernels"])

    hidden, nodes = config["shapes"]["target"]["hidden_size"], options["speculative_num_draft_tokens"]
    for row, tokens in ((prefill, TILE), (decode, nodes)):
        assert row["aliased_bytes"] >= report["state_bytes"] > row["scratch_bytes"]
        # At most a row or two of activations for each token, which no weight and no layer's cache is.
        assert all(math.prod(sides(collective)) <= tokens * 2 * hidden for collective in row["collectives"])
    gathers = [c for c in prefill["collectives"] if c["kind"] == "all-gather" and math.prod(sides(c)) == TILE * hidden]
    assert sum(c["count"] for c in gathers) >= 2 * layers, "prefill is sequence-parallel"

    # In a round, all but a few candidates' scores travel as reductions of the residual stream. So logits never do.
    large = [c for c in decode["collectives"] if math.prod(sides(c)) >= 2048 and CANDIDATES + 1 not in sides(c)]
    assert {c["kind"] for c in large} == {"all-reduce"}
    streams = [c for c in large if sides(c)[-1] in {shape["hidden_size"] for shape in config["shapes"].values()}]
    # EAGLE's layer is in the text twice, for the root and in a loop. Each pass embeds, and the taps are projected.
    passes = (layers, 1, 1) if "eagle" in name else (layers, 1)
    assert sum(c["count"] for c in streams) == sum(2 * depth + 1 for depth in passes) + 1
    others = sum(c["count"] for c in large if c not in streams and sides(c)[-1] != 256)  # the Markov embedding
    assert others == (sum(passes) if "cp_size" in options else 0), "the merge of attention's parts"


DEEPSEEK = yaml.safe_load((CONFIGS / "deepseek-v3-mtp.yaml").read_text())["shapes"]["target"]
_SPARSE, _HYBRID = TARGETS["qwen3-30b-a3b"], TARGETS["qwen3.5-9b"] | {"full_attention_interval": 2}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
FAMILIES = {
    "deepseek-v3": DEEPSEEK | {"first_k_dense_replace": 1, "quantization_config": None},
    "qwen3-next": _SPARSE | _HYBRID | {"model_type": "qwen3_next", "shared_expert_intermediate_size": 512},
    "qwen3.5": _HYBRID,
    "qwen3.5-moe": _SPARSE | _HYBRID | {"model_type": "qwen3_5_moe", "shared_expert_intermediate_size": 512},
    "qwen3-moe": _SPARSE,
    "glm4-moe": _SPARSE | {"model_type": "glm4_moe"},
    "gpt-oss": _SPARSE
    | {"model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "head_dim": 64, "rope_scaling": _YARN}
    | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek-v3", *map(exhaustive, list(FAMILIES)[1:])])
def test_each_family_compiles(name, tmp_path):
    need_libtpu()
    (tmp_path / "config.json").write_text(json.dumps(FAMILIES[name] | {"num_hidden_layers": 2}))
    method = "NGRAM" if name in ("qwen3-moe", "gpt-oss") else "NEXTN"
    sizes = {"max_running_requests": 1, "chunked_prefill_size": 2 * TILE, "disable_logit_features": True}
    sizes |= {"tp_size": 4, "dp_size": 2, "ep_size": {"qwen3.5": 1, "deepseek-v3": 8}.get(name, 2)}
    sizes |= {"context_length": 4096}
    settings = Settings(model_path=str(tmp_path), speculative_algorithm=method, speculative_num_steps=3, **sizes)
    report = size(settings, "v6e:2x4", 1024)
    assert report["kernels"] == "Pallas (TPU)"
    for row, tokens in zip(report["programs"], (2 * TILE, 12 if method == "NGRAM" else 4), strict=True):
        assert "tree_attention" in row["kernels"] and row["aliased_bytes"] >= report["state_bytes"]
        assert row["scratch_bytes"] < report["weight_bytes"] / 10, "no layer's experts are copied"
        assert not [c for c in row["collectives"] if math.prod(sides(c)) > tokens * 2 * FAMILIES[name]["hidden_size"]]


@pytest.mark.slow
def test_the_command_sizes_a_model_or_says_why_it_does_not_fit(tmp_path):
    need_libtpu()

    def run(file, *flags):
        command = [sys.executable, "-m", "specjax.compile", "--config", str(file), *flags]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})

    failed = run(CONFIGS / "llama-70b-eagle3.yaml", "--topology", "v5e:2x4")
    assert failed.returncode and re.search(r"take 1\d\.\d GiB on each device, which has 15.8", failed.stderr)
    assert "need 8 devices" in run(CONFIGS / "llama-70b-eagle3.yaml", "--topology", "v6e:2x2").stderr

    small = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 256, "mask_token_id": 0}
    file, _ = shallow("qwen3-8b-dspark", tmp_path, 2, **small)
    flags = (
        "--topology v6e:2x2 --tp 2 --dp 2 --max-running-requests 1 --chunked-prefill-size 64 --speculative-num-steps 3"
    )
    done = run(file, *flags.split(), "--json", str(tmp_path / "sized.json"))
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "sized.json").read_text())
    token = 3 * 2 * 4 * 128 * 2  # bytes on a device: layers, keys and values, heads, their size, bfloat16
    assert report["kv_tokens_that_fit"] == pytest.approx(report["memory_bytes"] / token, rel=0.01)
    assert f"{report['kv_tokens_that_fit']:,} would fit" in done.stdout and "all-reduce" in done.stdout
    assert report["programs"][-1]["name"].endswith("processing logits")


def test_collectives_are_read_from_a_programs_text():
    text = (
        "%a = bf16[8,64]{1,0} all-reduce(%x), channel_id=1\n"
        "%b = (f32[2], f32[16,3]) all-gather-start(%y), dimensions={0}\n"
        "%c = f32[16,3] all-gather-done(%b)\n}\n"
        "%all-reduce-scatter.1 (p: bf16[8,64]) -> bf16[2,64] {\n%d = bf16[8,64]{1,0} all-reduce(%p)\n}\n"
    )
    assert hlo.collectives(text) == {
        ("all-reduce", "bf16[8,64]", 1024): 1,
        ("all-gather", "f32[16,3]", 192): 1,
        ("reduce-scatter", "bf16[8,64]", 1024): 1,
    }
