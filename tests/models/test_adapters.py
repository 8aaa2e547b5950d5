"""LoRA adapters against the models that PEFT merges them into, and those that are refused."""

import json

import jax
import numpy as np
import pytest

import specjax
from specjax import ConfigError, RequestError, Shape
from specjax.config.settings import Settings
from specjax.layers.lora import projections_in
from tests.support.adapters import NEW_TOKENS, both_adapters, reference, save_adapter, saved_by_peft
from tests.support.checkpoints import BASE, FAMILIES, PROMPT, draw, model_shapes, save, save_model
from tests.support.command_line import parse
from tests.support.conformance import QWEN
from tests.support.families import REFERENCE
from tests.support.marks import exhaustive, slow
from tests.support.rounds import run_rounds

NAMES = ["all", None, "some"]
_OTHERS = ("qwen3-next", "deepseek-v3", "glm-5.2", "minimax-m2", "gemma4-shared", "nemotron-h")


@pytest.mark.parametrize(
    "name, tp",
    [("phi3", 1), exhaustive("qwen3.5", 2), exhaustive("phi3", 4), *(exhaustive(name, 2) for name in _OTHERS)],
)
def test_logits_are_those_of_the_merged_model(name, tp, tmp_path):
    with jax.set_mesh(specjax.make_mesh(tp=tp) if tp > 1 else None):
        folder = save_model(tmp_path, **FAMILIES[name])
        target = specjax.load(folder, dtype="float32", lora_paths=both_adapters(name, tmp_path)).target
        for adapter in ("all", "some"):
            text = PROMPT + reference()[f"{name}/{adapter}/ids"][:-1].tolist()
            logits, _ = specjax.forward(target, text, lora_path=adapter)
            np.testing.assert_allclose(logits[::16], reference()[f"{name}/{adapter}/logits"], atol=3e-4)
            assert abs(logits[0] - REFERENCE[f"{name}/logits"][0]).max() > 0.1


@pytest.mark.parametrize(
    "name, tp, shape",
    [
        exhaustive("phi3", 1, Shape(3, 2, 8)),
        exhaustive("phi3", 1, Shape.chain(0)),
        *(exhaustive(name, 2, Shape(3, 2, 8)) for name in ("glm-5.2", "qwen3-next", "gemma4-shared")),
    ],
    ids=str,
)
def test_the_steps_take_an_adapter_for_each_prompt(name, tp, shape, tmp_path):
    """On a mesh, prefill gives each device only some of the rows."""
    with jax.set_mesh(specjax.make_mesh(tp=tp) if tp > 1 else None):
        folder = save_model(tmp_path, **FAMILIES[name])
        adapters = both_adapters(name, tmp_path)
        pair = specjax.load(folder, dtype="float32", speculative_draft_model_path=folder, lora_paths=adapters)
        options = {"max_new_tokens": NEW_TOKENS, "chunk_size": 16, "page_size": 8, "budget": 2 + 2 * shape.nodes}
        outputs, rounds, _ = run_rounds(pair, [PROMPT] * 3, shape, lora_path=NAMES, **options)
    wanted = [reference()[f"{name}/{own}/ids"] if own else REFERENCE[f"{name}/ids"][:NEW_TOKENS] for own in NAMES]
    assert outputs == [ids.tolist() for ids in wanted]
    assert shape.nodes == 1 or any(done.accepted for _, done in rounds[0] + rounds[2])


@pytest.mark.parametrize("quantization, tp", [slow("int4", 1), exhaustive("int8", 2), exhaustive("fp8", 1)])
def test_a_quantised_target_gains_the_adapter_unrounded(quantization, tp, tmp_path):
    """The reference is a float32 checkpoint of the widened weights, with the adapter merged here."""
    config = BASE | {"model_type": "llama", "hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
    tensors = draw(model_shapes(BASE | {"model_type": "llama"}))
    sizes = {32: 128, 48: 256, 64: 256}
    tensors = draw({name: tuple(sizes.get(side, side) for side in x.shape) for name, x in tensors.items()})
    folder = save(tmp_path / "base", config, tensors)
    settings = {"dtype": "float32", "quantization": quantization, "disable_fp8_activations": True}
    factors = {}
    for number, layer in enumerate(specjax.load(folder, **settings).target.stack.layers):
        for linear, matrices in projections_in(layer):
            assert linear.weight.scheme
            edges = np.cumsum([matrix.shape[0] for matrix in matrices])[:-1]
            for matrix, widened in zip(matrices, np.split(np.asarray(linear.weight[...]), edges), strict=True):
                module = f"model.layers.{number}.{matrix.name}".removesuffix(".weight")
                down, up = draw({f"{module}A": (2, matrix.shape[1]), f"{module}B": (matrix.shape[0], 2)}).values()
                factors |= {f"base_model.model.{module}.lora_{side}.weight": x for side, x in (("A", down), ("B", up))}
                tensors[f"{module}.weight"] = widened + 0.125 * up @ down
    adapter = save_adapter(tmp_path / "adapter", {"peft_type": "LORA", "r": 2, "lora_alpha": 0.25}, factors)
    wanted, _ = specjax.forward(specjax.load(save(tmp_path / "merged", config, tensors)).target, PROMPT)
    with jax.set_mesh(specjax.make_mesh(tp=tp) if tp > 1 else None):
        target = specjax.load(folder, lora_paths=adapter, **settings).target
        np.testing.assert_allclose(specjax.forward(target, PROMPT, lora_path=adapter)[0], wanted, atol=3e-4)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"use_dora": True}, "use_dora True in adapter_config.json is not supported"),
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"bias": "all"}, "bias 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"alora_invocation_tokens": [0]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"an_option_of_next_year": 1}, "an_option_of_next_year"),
        ({"r": 4}, "v_proj needs a lora_A and a lora_B of rank 4"),
        ({"lora_alpha": "8"}, "lora_alpha must give a number"),
        ({"use_rslora": "no"}, "use_rslora must be true or false"),
        ({"rank_pattern": {"(": 1}}, "rank_pattern must map regular expressions"),
    ],
)
def test_an_option_that_is_not_honoured_is_refused_by_name(options, message, tmp_path):
    config, tensors = saved_by_peft("tiny-qwen3", "some")
    with pytest.raises(ConfigError, match=message):
        specjax.load(QWEN, lora_paths=save_adapter(tmp_path, config | options, tensors))


def test_tensors_that_do_not_fit_are_refused_by_name(tmp_path):
    config, tensors = saved_by_peft("tiny-qwen3", "some")
    first = "base_model.model.model.layers.0.self_attn.v_proj.lora_A.weight"
    head = {f"base_model.model.lm_head.lora_{side}.weight": np.ones((3, 3), np.float32) for side in "AB"}
    for changed, message in (
        (tensors | {first: tensors[first] * np.nan}, "lora_A.weight holds NaN"),
        (tensors | {first: np.int8(tensors[first])}, "not a matrix of floats"),
        (tensors | {first: tensors[first][:, :8].copy()}, "is for another model: its model.layers.0.self_attn.v_proj"),
        ({name: x for name, x in tensors.items() if name != first}, "needs a lora_A and a lora_B"),
        (tensors | {"model.embed_tokens.lora_embedding_A": tensors[first]}, "lora_embedding_A is no factor"),
        (tensors | head, "changes lm_head, which is none of the projections"),
        ({}, "holds no tensors"),
    ):
        with pytest.raises(ConfigError, match=message):
            specjax.load(QWEN, lora_paths=save_adapter(tmp_path, config, changed))
    (tmp_path / "adapter_model.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"holds no adapter_model\.safetensors"):
        specjax.load(QWEN, lora_paths=tmp_path)
    with pytest.raises(RequestError, match=r"'a' is none of the loaded adapters \(none\)"):
        specjax.start(specjax.load(QWEN), [[1]], lora_path="a")


@pytest.mark.parametrize(
    "flags",
    [
        "--lora-paths a=/a b=/b --max-loras-per-batch 2 --max-lora-rank 64 --lora-target-modules all",
        "--enable-lora --lora-modules a=/a b=/b --max-loras 2 --max-cpu-loras 4 --lora-dtype auto",
    ],
)
def test_the_peers_launch_lines_are_taken(flags):
    assert parse(f"m {flags}").adapters == {"a": "/a", "b": "/b"}


def test_a_model_with_adapters_can_be_sized_without_being_built(tmp_path):
    adapters = both_adapters("tiny-qwen3", tmp_path)
    target = jax.eval_shape(lambda: specjax.load(QWEN, load_format="dummy", lora_paths=adapters).target)
    assert target.stack.layers[0].mixer.out.adapters.up.shape == (2, 6, target.config.hidden_size)


def test_adapters_are_named_as_either_peer_names_them():
    sglang = {"lora_name": "c", "lora_path": "/c", "pinned": True}
    vllm = json.dumps({"name": "d", "path": "/d", "base_model_name": "m"})
    settings = Settings(model_path="m", enable_lora=True, lora_paths=["a=/x=y", "org/b", sglang, vllm])
    assert settings.adapters == {"a": "/x=y", "org/b": "org/b", "c": "/c", "d": "/d"}
    for options, message in (
        ({"lora_paths": ["a=/x", "a=/y"]}, "names the adapter a twice"),
        ({"lora_paths": "a="}, "needs a name and a path"),
        ({"lora_paths": "{"}, "invalid JSON"),
        ({"lora_paths": [{"name": "a", "path": "b", "scale": 2}]}, "the key scale is not supported"),
        ({"enable_lora": True}, "enable_lora goes with lora_paths"),
        ({"enable_lora": False, "lora_paths": "a"}, "enable_lora goes with lora_paths"),
    ):
        with pytest.raises(ConfigError, match=message):
            Settings(model_path="m", **options)
