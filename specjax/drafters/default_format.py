"""Which drafts the engine quantises to FP8 unasked: those whose rounds that shortens, at little cost in drafts."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from specjax.config.settings import Settings
from specjax.drafters.detect import detect
from specjax.models.decoder import Decoder
from specjax.weights.source import Weights

_METHODS = ("EAGLE3", "DFLASH", "DSPARK")
_LEAST_HIDDEN = 2048  # a narrower draft's time goes to launches, not to reading its weights
_TILE = 64  # the kernels for packed weights take sides that are multiples of this


def pays_in_fp8(settings: Settings, config: Mapping[str, Any], *, weights: Weights, target: Decoder) -> bool:
    """For a draft that is stored in 16 bits."""
    is_free_to_choose = not (
        settings.speculative_draft_model_quantization
        or settings.disable_fp8_activations
        or settings.speculative_token_map  # whose head may have any size
        or settings.speculative_use_rejection_sampling  # under which a seeded text depends on the drafter
    )
    is_on_one_hopper = target.head.backend == "gpu" and jax.sharding.get_abstract_mesh().size <= 1
    hidden = target.config.hidden_size
    matrices = [shape for shape in weights.shapes.values() if len(shape) == 2 and min(shape) > 1]
    sides = {hidden, target.config.vocab_size}.union(*matrices)
    suits_the_kernels = target.stack.dtype == jnp.bfloat16 and not any(side % _TILE for side in sides)
    if not (is_free_to_choose and is_on_one_hopper and suits_the_kernels and hidden >= _LEAST_HIDDEN):
        return False
    return detect(config, weights) in _METHODS
