"""The public forward pass: its logits against transformers', and its gradient against differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from kernels_pallas.experts import reference as experts
from specjax import RequestError
from specjax.step import forward as module
from tests.support.checkpoints import FAMILIES, PROMPT, save_model
from tests.support.conformance import LLAMA
from tests.support.families import REFERENCE
from tests.support.marks import each_family


def loss(target, tokens):
    logits, _ = specjax.forward(target, tokens)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits[:, :-1]), tokens[:, 1:, None], -1).mean(), logits


def check(name, folder, **settings):
    target = specjax.load(save_model(folder, **FAMILIES[name]), dtype="float32", **settings).target
    text = np.array(PROMPT + REFERENCE[f"{name}/ids"][:-1].tolist())
    tokens = jnp.stack([text[::-1], text])
    both = jax.jit(jax.value_and_grad(loss, has_aux=True, allow_int=True))
    (_, logits), gradient = both(target, tokens)
    np.testing.assert_allclose(logits[1, ::4], REFERENCE[f"{name}/logits"], atol=3e-4)

    # Along the gradient, the loss rises by its squared length. The step is too short to change a choice of experts.
    slopes = [np.asarray(leaf) for leaf in jax.tree.leaves(gradient) if leaf.dtype == np.float32]
    squared = sum(float((slope**2).sum()) for slope in slopes)
    step = 2e-4 / squared

    def loss_at(step):
        def moved(weight, slope):
            if slope.dtype != np.float32:  # packed codes
                return weight
            return jax.device_put(np.asarray(weight) + step * np.asarray(slope), weight.sharding)

        return both(jax.tree.map(moved, target, gradient), tokens)[0][0]

    assert loss_at(step) - loss_at(-step) == pytest.approx(4e-4, rel=0.03)
    return target, gradient


@each_family("llama3-tied", among=FAMILIES)
def test_logits_are_transformers_and_the_gradient_is_the_slope(name, tmp_path):
    target, gradient = check(name, tmp_path)
    assert np.any(gradient.head.weight[...]) != target.tied


@pytest.mark.exhaustive
def test_it_needs_no_kernel_and_runs_on_a_mesh_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MAX_SCORES", 2**13)
    with jax.set_mesh(specjax.make_mesh(tp=2)):
        check("gpt-oss", tmp_path, kernels="interpret")


@pytest.mark.exhaustive
def test_more_tiles_of_experts_than_one_step_takes_have_a_gradient(tmp_path, monkeypatch):
    monkeypatch.setattr(experts, "_AT_ONCE", 2)
    check("mixtral", tmp_path)


def test_features_are_the_tapped_streams_and_bad_input_is_refused():
    target = specjax.load(LLAMA, dtype="float32").target
    tokens = [1, 296, 202, 533]
    logits, features = specjax.forward(target, tokens, taps=(0, -1))
    first, final = np.split(features, 2, -1)
    np.testing.assert_array_equal(first, np.asarray(target.embed.weight[...])[tokens])
    np.testing.assert_allclose(final @ np.asarray(target.head.weight[...]).T, logits, atol=1e-4)
    for given, taps, message in (
        ([1.0], (), "non-empty array of ids"),
        ([768], (), "ids below 768"),
        ([3, -100], (), "not negative"),
        ([[1, 2], [3]], (), "pad shorter rows"),
        (tokens, -1, "taps must be a sequence"),
        (tokens, (99,), "taps must be from -1"),
        ([1] * (target.config.context_length + 1), (), "more than the target's context"),
    ):
        with pytest.raises(RequestError, match=message):
            specjax.forward(target, given, taps=taps)
