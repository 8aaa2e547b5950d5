"""After an update, every array equals that of a pair which was loaded from those tensors. No engine is started."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding

import specjax
from specjax import ConfigError, loading
from specjax.config.settings import Settings
from specjax.engine.runner.updates import Update
from specjax.weights.arrays import is_finite
from specjax.weights.weight import weights_in
from tests.support.checkpoints import BASE, FAMILIES, draw, model_shapes, save, save_model
from tests.support.draft_variants import BLOCKS, D2T, EAGLES, TARGET
from tests.support.marks import exhaustive, slow
from tests.support.paths import DATA
from tests.support.quantised import DESCRIPTIONS, save_both
from tests.support.updates import nudged, save_like, tensors_of
from tests.support.vision_checkpoints import save_seeing

LLAMA = BASE | {"model_type": "llama"}
TIED = LLAMA | {"tie_word_embeddings": True}
WITH_MTP = ("glm4-moe", "deepseek-v3", "qwen3-next", "qwen3.5", "qwen3.5-moe", "glm-5.2", "nemotron-3")
UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


def load(folder, drafter=None, **settings):
    return loading.load_all(Settings.from_dict({"model_path": folder, "dtype": "float32"} | settings), drafter)


def update(loaded, target=None, drafter=None):
    change = Update(loaded, target=target, drafter=drafter)
    before = jax.tree.leaves(loaded.pair)
    change.check()
    assert all(a is b for a, b in zip(before, jax.tree.leaves(loaded.pair), strict=True))
    return change.apply()


def refusal(loaded, target=None, drafter=None):
    with pytest.raises(ConfigError) as error:
        Update(loaded, target=target, drafter=drafter).check()
    return str(error.value)


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert a.dtype == b.dtype and np.asarray(a).tobytes() == np.asarray(b).tobytes()
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)


def under(shards):
    return jax.set_mesh(specjax.make_mesh(tp=shards) if shards > 1 else None)


def as_a_trainer_has_them(arrays):
    """Split by rows over other devices than the engine's, on a mesh with an explicit axis."""
    mesh = jax.make_mesh((2,), ("fsdp",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[2:])
    with jax.set_mesh(None):
        return {
            name: jax.device_put(x, NamedSharding(mesh, jax.P("fsdp") if x.ndim and len(x) % 2 == 0 else jax.P()))
            for name, x in arrays.items()
        }


def in_two_halves(arrays):
    """Neighbours, such as a layer's keys and queries or two experts, are parted. A layer's stacked experts are not."""
    names = sorted(arrays)
    first = {name for name in names[::2] if ".experts." not in name or name.split(".experts.")[1][0].isdigit()}
    return [{name: arrays[name] for name in names if (name in first) == is_first} for is_first in (True, False)]


@pytest.mark.parametrize(
    "name, shards, options",
    [
        ("llama3-tied", 1, {}),
        slow("llama3-tied", 2, {"quantization": "int4"}),
        exhaustive("qwen3.5-moe", 1, {}),
        exhaustive("mixtral", 2, {"quantization": "fp8", "ep_size": 2}),
        exhaustive("mixtral", 2, {"quantization": "int8"}),
        exhaustive("deepseek-v3", 2, {"speculative_draft_tp_size": 1, "ep_size": 2}),
        *(exhaustive(name, 2, {}) for name in FAMILIES),
    ],
)
def test_a_target_from_a_folder_and_from_arrays_in_parts(name, shards, options, tmp_path):
    first, second = (save_model(tmp_path / str(seed), seed, **FAMILIES[name]) for seed in (0, 1))
    options = options | ({"speculative_algorithm": "NEXTN"} if name in WITH_MTP else {})
    with under(shards):
        loaded = load(first, **options)
        assert_same(update(loaded, second), load(second, **options).pair)
        for half in in_two_halves(as_a_trainer_has_them(tensors_of(first))):
            update(loaded, half)
            for array in half.values():
                array.delete()  # as a donation would
        assert_same(loaded.pair, load(first, **options).pair)


def test_one_of_several_joined_matrices_changes_alone(tmp_path):
    old, new = (draw(model_shapes(LLAMA), seed) for seed in (0, 1))
    given = {name: new[name].copy() for name in new if "q_proj" in name or name in (UP, EMBEDDING)}
    expected = load(save(tmp_path / "mixed", LLAMA, old | given), quantization="int8").pair
    pair = update(load(save(tmp_path / "old", LLAMA, old), quantization="int8"), given)
    given[EMBEDDING][:] = 0  # the caller's arrays are the caller's still
    assert_same(pair, expected)


@pytest.mark.exhaustive
def test_an_image_encoder_in_parts(tmp_path):
    old = save_seeing(tmp_path / "old", "qwen3-vl")
    arrays = nudged(tensors_of(old))
    loaded = load(old)
    for half in in_two_halves(as_a_trainer_has_them(arrays)):
        update(loaded, half)
    assert_same(loaded.pair, load(save_like(old, tmp_path / "new", arrays)).pair)


@pytest.mark.parametrize(
    "kind, shards", [slow("fp8-block", 1), *(exhaustive(kind, 2) for kind in DESCRIPTIONS if kind != "modelopt-block")]
)
def test_a_quantised_checkpoint_takes_codes_or_rounds_what_it_is_given(kind, shards, tmp_path):
    packed, plain = save_both(tmp_path, kind, LLAMA)
    with under(shards):
        loaded = load(packed)
        for weight in weights_in(loaded.pair):
            weight.fill(jax.tree.map(jnp.zeros_like, weight.values))
        arrays = as_a_trainer_has_them(tensors_of(packed))
        keys = {name: arrays.pop(name) for name in list(arrays) if "k_proj" in name}
        update(loaded, keys)
        expected = load(packed).pair
        assert_same(update(loaded, arrays), expected)

        if kind == "modelopt-nvfp4":
            assert "must come quantised, as specjax cannot round to nvfp4" in refusal(loaded, plain)
            return
        doubled = {name: 2 * values for name, values in tensors_of(plain).items()}
        for ours, theirs in zip(weights_in(update(loaded, doubled)), weights_in(expected), strict=True):
            values = 2 * np.asarray(theirs[...])  # each is within half a step: of 15 across the range, or of FP8
            np.testing.assert_allclose(ours[...], values, atol=abs(values).max() / 14)
        assert f"is quantised as {DESCRIPTIONS[kind]['quant_method']}" in refusal(load(plain), packed)


@pytest.mark.parametrize(
    "name, options",
    [
        ("specforge-shared-head-reduced", {}),
        slow("gated-causal", {"speculative_draft_model_quantization": "int8"}),
        exhaustive("eagle-qwen2-token-map", {"speculative_token_map": DATA / "token_map.pt"}),
        *(exhaustive(name, {}) for name in EAGLES | BLOCKS),
    ],
)
def test_a_drafter_follows_the_target_and_takes_its_own_tensors(name, options, tmp_path):
    config, shapes, _, _ = (EAGLES | BLOCKS)[name]
    ids = {"d2t": D2T} if "d2t" in shapes or config.get("draft_vocab_size") else {}
    tied = TARGET | {"tie_word_embeddings": True}
    targets = [save(tmp_path / f"target{seed}", tied, draw(model_shapes(tied), seed)) for seed in (0, 1)]
    drafts = [save(tmp_path / f"draft{seed}", config, draw(shapes, seed) | ids) for seed in (2, 3)]

    def fresh(target, draft):
        return load(targets[target], speculative_draft_model_path=drafts[draft], **options)

    loaded = fresh(0, 0)
    assert_same(update(loaded, targets[1]), fresh(1, 0).pair)
    assert_same(update(loaded, drafter=drafts[1]), fresh(1, 1).pair)
    assert_same(update(loaded, tensors_of(targets[0]), tensors_of(drafts[0])), fresh(0, 0).pair)
    assert_same(update(loaded, drafter=fresh(1, 1).pair.drafter), fresh(0, 1).pair)  # less what that one borrows
    assert_same(update(loaded, fresh(1, 0).pair.target), fresh(1, 1).pair)
    if ids:
        assert "d2t gives ids from" in refusal(loaded, drafter={"d2t": D2T + 10**6})


def test_a_draft_that_is_a_language_model_and_a_tied_head(tmp_path):
    old, new = (draw(model_shapes(TIED), seed) for seed in (0, 1))
    state_dict = new | {"lm_head.weight": new[EMBEDDING]}
    tied, retied = save(tmp_path / "old", TIED, old), save(tmp_path / "new", TIED, new)
    expected = load(retied, speculative_draft_model_path=retied).pair
    loaded = load(tied, speculative_draft_model_path=tied)
    assert_same(update(loaded, state_dict, state_dict), expected)
    assert "head is tied" in refusal(loaded, new | {"lm_head.weight": old[EMBEDDING]})
    options = {"speculative_draft_model_path": tied, "dtype": "float32"}
    assert_same(specjax.load(tied, target_weights=state_dict, draft_weights=new, **options), expected)

    # Some checkpoints store a head that their config ties.
    stored_twice = load(save(tmp_path / "twice", TIED, old | {"lm_head.weight": old[EMBEDDING]}))
    assert_same(update(stored_twice, retied), load(save(tmp_path / "both", TIED, state_dict)).pair)


@pytest.mark.exhaustive
def test_an_mtp_layer_stays_if_a_trainer_leaves_it_out(tmp_path):
    first, second = (save_model(tmp_path / str(seed), seed, **FAMILIES["qwen3.5"]) for seed in (0, 1))
    old, new = tensors_of(first), tensors_of(second)
    old_mtp, new_mtp = ({name: x for name, x in arrays.items() if "mtp." in name} for arrays in (old, new))
    loaded = load(first, speculative_algorithm="NEXTN")
    without = save_like(second, tmp_path / "without", {name: new[name] for name in new.keys() - new_mtp.keys()})
    mixed = save_like(second, tmp_path / "mixed", new | old_mtp)
    assert_same(update(loaded, without), load(mixed, speculative_algorithm="NEXTN").pair)
    assert_same(update(loaded, drafter=new_mtp), load(second, speculative_algorithm="NEXTN").pair)
    assert_same(update(loaded, drafter=first), load(mixed, speculative_algorithm="NEXTN").pair)


class Heads(specjax.Drafter):
    name = "HEADS"

    def __init__(self, target, value=0.0):
        self.embed = target.embed
        self.heads = nnx.List([nnx.Param(jnp.full((2, 3), value))])
        self.same = self.heads[0]
        self.steps = nnx.data(jnp.full(2, int(value)))

    def shapes(self):
        return (specjax.Shape.chain(1),)


def test_a_drafter_of_ones_own_by_its_attributes(tmp_path):
    loaded = load(save_model(tmp_path / "target"), Heads)
    target, first = loaded.pair
    changed = update(loaded, drafter={"heads.0": np.ones((2, 3))}).drafter
    assert changed.embed.weight is target.embed.weight
    assert (changed.heads[0][...] == 1).all() and changed.same is changed.heads[0] and not changed.steps.any()
    export = save(tmp_path / "export", {}, {"heads.0": np.full((2, 3), 5, np.float32)})
    assert (update(loaded, drafter=export).drafter.heads[0][...] == 5).all()
    assert "heads.0 is missing" in refusal(loaded, drafter=save(tmp_path / "less", {}, {"steps": np.ones(2, int)}))
    assert_same(update(loaded, drafter=Heads(target, 2.0)).drafter, Heads(target, 2.0))
    assert_same(first, Heads(target))  # the user's object
    assert "unexpected tensor heads.1" in refusal(loaded, drafter={"heads.1": np.ones((2, 3))})
    assert "heads.0 holds NaN" in refusal(loaded, drafter=jax.tree.map(lambda x: x * np.nan, first))
    assert "not built as pair.drafter is" in refusal(loaded, drafter=specjax.Drafter())


def test_what_is_wrong_is_named(tmp_path):
    arrays = draw(model_shapes(LLAMA))
    folder = save(tmp_path / "model", LLAMA, arrays)
    loaded = load(folder, dtype="float16")
    partial = save(tmp_path / "partial", LLAMA, {name: arrays[name] for name in arrays if name != UP})
    other = save(tmp_path / "other", LLAMA | {"rms_norm_eps": 0.5}, arrays)
    deleted = jnp.array(arrays[UP])
    deleted.delete()
    for given, message in (
        ({UP: np.zeros((8, 32))}, f"{UP} has shape [8, 32]"),
        ({UP: np.full_like(arrays[UP], np.nan)}, f"{UP} holds NaN"),
        ({UP: jnp.full_like(arrays[UP], 1e5)}, "is infinite in float16"),
        ({UP: arrays[UP].astype(np.int8)}, "is quantised (int8), and has no scales"),
        ({"model.layers.9.mlp.up_proj.weight": arrays[UP]}, "unexpected tensor model.layers.9"),
        ({UP: deleted}, f"{UP} has been deleted"),
        ({"model": arrays}, "'model' is a dict"),
        ({}, "holds no tensors"),
        ([arrays], "but it is a list"),
        (partial, f"{UP} is missing"),
        (other, "with norm_eps 0.5 and not"),
        (str(tmp_path / "absent"), "is not a folder"),
        (tmp_path, "holds no weights"),
        (None, "give new weights"),
        (load(folder, quantization="int8").pair.target, "not built as pair.target is"),
    ):
        assert message in refusal(loaded, given)
    assert "has no weights to update" in refusal(loaded, drafter=folder)

    loaded = load(folder, speculative_draft_model_path=folder)
    assert "with rms_norm_eps 0.5" in refusal(loaded, drafter=other)
    Path(other, "config.json").write_text(json.dumps(LLAMA | {"specjax_format_version": 99}))
    assert "specjax_format_version 99" in refusal(loaded, drafter=other)
    Path(other, "config.json").write_text(json.dumps(LLAMA | {"transformers_version": "9"}))
    update(loaded, other, other)
    for options, message in (
        ({"target_weights": {UP: arrays[UP]}}, "target_weights: tensor model.embed_tokens.weight is missing"),
        ({"target_weights": arrays, "load_format": "dummy"}, "load_format cannot be dummy"),
        ({"draft_weights": arrays}, "needs speculative_draft_model_path"),
    ):
        with pytest.raises(ConfigError, match=message):
            specjax.load(folder, **options)


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e8m0fnu"])
def test_the_hosts_check_finds_any_value_that_is_not_finite(dtype):
    limits = jnp.finfo(dtype)
    values = np.array([[limits.min, 1], [limits.max, limits.tiny]], dtype)
    assert is_finite(values) and is_finite(values.T)
    for bad in (np.nan, -np.nan, np.inf, -np.inf):
        values[0, 1] = bad
        assert not is_finite(values)
