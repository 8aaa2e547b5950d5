"""Which drafts the engine quantises without being asked."""

import jax
import pytest

from specjax import loading
from specjax.bench.random_models import write_models
from specjax.bench.shapes import TARGETS
from specjax.config.settings import Settings
from specjax.layers.packed import weight_format


@pytest.mark.parametrize(
    "drafter, sizes, options, backend, found",
    [
        ("dspark", {}, {}, "gpu", "fp8"),
        ("eagle3", {}, {}, "gpu", "fp8"),
        ("eagle3", {}, {}, "portable", None),
        ("eagle3", {}, {"speculative_draft_model_quantization": "unquant"}, "gpu", None),
        ("eagle3", {}, {"speculative_draft_model_quantization": "int8"}, "gpu", "int8"),
        ("eagle3", {}, {"speculative_use_rejection_sampling": True}, "gpu", None),
        ("eagle3", {"hidden_size": 1024}, {}, "gpu", None),
        ("eagle3", {"vocab_size": 1000}, {}, "gpu", None),
    ],
)
def test_a_wide_draft_on_hopper_is_served_in_fp8(drafter, sizes, options, backend, found, monkeypatch, tmp_path):
    monkeypatch.setitem(TARGETS, "wide", TARGETS["tiny"] | {"hidden_size": 2048, "num_hidden_layers": 8} | sizes)
    monkeypatch.setattr(loading.pair, "resolve_backend", lambda *_: (backend, None))
    settings = Settings(**write_models(tmp_path, "wide", drafter) | options | {"dtype": "bfloat16"})
    pair = jax.eval_shape(lambda: loading.load_all(settings, may_quantise_draft=True).pair)
    assert (weight_format(pair.target), weight_format(pair.drafter)) == (None, found)
