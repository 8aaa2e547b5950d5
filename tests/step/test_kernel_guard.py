"""Which kernels a card gets, what start-up says of them, and the check that guards them."""

import logging
from types import SimpleNamespace

import jax
import pytest

from kernels_pallas import self_check
from kernels_pallas.backend import JAX_SUITS_GPU, native_backend
from specjax import ConfigError, Drafter, loading
from specjax.bench.shapes import TARGETS, random_target
from specjax.engine.runner.kernel_report import describe_kernels
from specjax.layers.cache import CacheConfig
from specjax.step import kernel_guard
from specjax.step.state import Pair


def card(capability):
    return SimpleNamespace(platform="gpu", compute_capability=capability, device_kind="a card")


@pytest.mark.parametrize(
    "capability, backend",
    [("9.0", "gpu"), ("8.0", "portable"), ("12.0", "portable"), ("7.5", "reference"), ("gfx942", "reference")],
)
def test_a_card_takes_its_kernels_only_with_a_jax_that_lowers_them(capability, backend, monkeypatch):
    monkeypatch.setattr("kernels_pallas.backend.JAX_SUITS_GPU", True)
    found, reason = native_backend(card(capability))
    assert found == backend and (reason is None) == (backend != "reference")
    if backend != "reference":
        assert loading.resolve_backend("portable", card(capability)) == ("portable", None)
        monkeypatch.setattr("kernels_pallas.backend.JAX_SUITS_GPU", False)
        found, reason = native_backend(card(capability))
        assert found == "reference" and f"not {jax.__version__}" in reason
    with pytest.raises(ConfigError, match="kernels is portable, but the GPU kernels need"):
        loading.resolve_backend("portable", card(capability))


@pytest.mark.skipif(not JAX_SUITS_GPU, reason="the GPU kernels need a newer JAX")
def test_each_op_takes_the_best_kernel_that_suits_it(monkeypatch):
    monkeypatch.setitem(TARGETS, "cut", TARGETS["qwen3-30b-a3b"] | {"num_hidden_layers": 1})

    def described(backend, *, page_size=64, dtype="bfloat16", kernels="auto"):
        pair = jax.eval_shape(lambda: Pair(random_target("cut", dtype, backend, quantization="int4"), Drafter()))
        pool = CacheConfig(slots=1, context_length=96, pages=2, page_size=page_size, backend=backend)
        return describe_kernels(kernels, pair, pool, None, tile=64)

    assert described("gpu") == "Pallas (Mosaic GPU)"
    assert described("gpu", page_size=24, kernels="pallas") == (
        "target's attention: Pallas (portable) (the page size must be 16, 32 or a multiple of 64, not 24); "
        "sampling, experts, quantised weights: Pallas (Mosaic GPU)"
    )
    assert described("portable") == (
        "target's attention, sampling, experts, quantised weights: Pallas (portable); 16-bit products, the router: XLA"
    )
    assert "not float32); sampling: Pallas (portable); " in described("portable", dtype="float32")
    with pytest.raises(ConfigError, match="the target's attention cannot use them: the dtype"):
        described("portable", dtype="float32", kernels="portable")


@pytest.mark.skipif(not JAX_SUITS_GPU, reason="the GPU kernels need a newer JAX")
@pytest.mark.parametrize(
    "backend, dtype, tile, in_xla",
    [
        ("gpu", "bfloat16", 64, None),
        ("gpu", "bfloat16", 32, "recurrent layers"),
        ("gpu", "float16", 64, "16-bit products"),
        ("portable", "bfloat16", 64, "16-bit products, recurrent layers"),
    ],
)
def test_start_up_names_what_is_left_to_xla(backend, dtype, tile, in_xla, monkeypatch):
    monkeypatch.setitem(TARGETS, "cut", TARGETS["qwen3.5-9b"] | {"num_hidden_layers": 4})
    pair = jax.eval_shape(lambda: Pair(random_target("cut", dtype, backend), Drafter()))
    pool = CacheConfig(slots=1, context_length=1024, pages=2, page_size=1024, backend=backend)
    text = describe_kernels("pallas", pair, pool, None, tile=tile)
    assert text.endswith(f"; {in_xla}: XLA") if in_xla else "XLA" not in text


@pytest.fixture
def only_probe(monkeypatch, tmp_path):
    """Makes the check one of a function of a number and the backend. Each call stands for a new start."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(kernel_guard, "_TESTED", None)

    def use(function):
        kernel_guard._failure.cache_clear()
        monkeypatch.setattr(self_check, "probes", lambda: {"doubling": self_check.Probe(function, (1.0,))})

    yield use
    kernel_guard._failure.cache_clear()


def test_kernels_that_fail_the_check_give_way_aloud_at_every_start(only_probe, caplog, tmp_path):
    def faulty(x, backend):
        if backend == "portable":
            raise RuntimeError("an illegal instruction")
        return 2 * x if backend == "reference" else x * float("nan")

    for function in (faulty, None):  # the second start would fail otherwise if it checked again
        only_probe(function)
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            backend, reason = kernel_guard.guarded("gpu")
        assert backend == "reference" and "doubling raised RuntimeError: an illegal instruction" in reason
        assert "doubling differs from the reference" in caplog.text and str(tmp_path) in caplog.text


def test_the_next_kernels_serve_if_they_pass(only_probe):
    only_probe(lambda x, backend: {"gpu": 2.1, "portable": 2.01, "reference": 2}[backend] * x)
    assert kernel_guard.guarded("gpu").backend == "portable"
    assert kernel_guard.guarded("portable") == ("portable", None)


def test_lack_of_memory_is_not_held_against_the_kernels(only_probe):
    def short(x, backend):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    only_probe(short)
    with pytest.raises(RuntimeError):
        kernel_guard.guarded("portable")
    only_probe(lambda x, backend: 2 * x)
    assert kernel_guard.guarded("portable") == ("portable", None)
