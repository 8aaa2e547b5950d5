"""The drafter that a run begins with: a new one, a published one, the target's MTP layer, or a user's own."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from specjax.drafters.base import Drafter
from specjax.drafters.own import OwnDrafter, build_drafter, check_export, fill_parameters, import_drafter
from specjax.models.decoder import Decoder
from specjax.training import design, drafter_spec
from specjax.training.objective import Objective
from specjax.training.own import OwnSpec, check_has_loss
from specjax.training.rows import Conversation
from specjax.training.settings import TrainSettings
from specjax.training.target import Target
from specjax.weights.checkpoint import Checkpoint
from specjax.weights.hub import model_folder, read_json

# From the loaded target and the training data, to the drafter and its tensors.
Begin = Callable[[Decoder, Sequence[Conversation]], tuple[Objective, dict[str, Any]]]


def plan(settings: TrainSettings, target: Target, own: OwnDrafter | None, *, with_defaults: bool) -> Begin:
    """Checks all that can be checked before the answers are written and the target is loaded."""
    if settings.drafter:
        return _of_own(settings, import_drafter(settings.drafter, "drafter") if own is None else own)
    if settings.draft_model_path:
        published = drafter_spec.published(settings, target.config, as_first_released=not with_defaults)
        return lambda *_: published
    if settings.method == "NEXTN":
        mtp = drafter_spec.mtp_layer(settings, target.json, target.checkpoint(jnp.float32), target.config)
        return lambda *_: mtp
    mask_token = 0 if settings.method == "EAGLE3" else _mask_token(settings, target)
    spec = design.designed(settings, target.json, mask_token, with_defaults=with_defaults)

    def begin(_: Decoder, training: Sequence[Conversation]) -> tuple[Objective, dict[str, Any]]:
        counts = np.zeros(target.config.vocab_size, int)
        for conversation in training:
            np.add.at(counts, conversation.tokens[conversation.in_answer], 1)
        return spec, design.first_tensors(spec, target.ends(), counts, settings.seed)

    return begin


def _of_own(settings: TrainSettings, own: OwnDrafter) -> Begin:
    if isinstance(own, type | Drafter):
        check_has_loss(own if isinstance(own, type) else type(own))
    path = settings.draft_model_path
    revision = settings.draft_model_revision
    if path:
        check_export(read_json(model_folder(path, revision) / "config.json"), path)

    def begin(target: Decoder, _: Sequence[Conversation]) -> tuple[Objective, dict[str, Any]]:
        drafter = nnx.clone(build_drafter(own, target))  # one that was passed in stays as it is
        if path:
            fill_parameters(drafter, Checkpoint(path, jnp.float32, revision=revision))
        return OwnSpec.of(drafter, settings.drafts)

    return begin


def _mask_token(settings: TrainSettings, target: Target) -> int:
    if settings.mask_token_id is not None:
        return settings.mask_token_id
    tokenizer = target.tokenizer
    ids = (tokenizer.mask_token_id, tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    return next(token for token in ids if token is not None)
