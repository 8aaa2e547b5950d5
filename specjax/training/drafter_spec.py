"""A drafter as its checkpoint holds it: a published layout's config, and tensors under that layout's names."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.drafters import exports
from specjax.drafters.block import BlockDrafter
from specjax.drafters.block_layouts import CALIBRATION
from specjax.drafters.detect import detect, load_drafter
from specjax.drafters.eagle import Eagle
from specjax.drafters.head import Head, check_ids
from specjax.drafters.options import refuse_mask_embedding
from specjax.errors import ConfigError
from specjax.models.config import ModelConfig
from specjax.models.decoder import Decoder
from specjax.models.registry import read_model
from specjax.step.forward import leave_the_kernels
from specjax.training import losses
from specjax.training.attention import check_differentiable
from specjax.training.files import write_drafter, write_json
from specjax.training.objective import Batch, Frozen, Guesses, Model, Params
from specjax.training.placement import from_host
from specjax.training.settings import TrainSettings
from specjax.weights.checkpoint import Checkpoint
from specjax.weights.files import Shape
from specjax.weights.hub import model_folder, read_json
from specjax.weights.source import Weights

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"
_SELECTION_BIAS = ".e_score_correction_bias"  # it has no gradient, and stays in float32
DRAFTS = 7


class Tensors(Weights):
    """Arrays by name, which may be traced. A drafter that is built from them is differentiable in them.

    A layer's experts are one stack for each matrix, with `*` in its name.
    """

    def __init__(self, tensors: Mapping[str, Any], dtype: DTypeLike):
        super().__init__("the drafter", {name: tensor.shape for name, tensor in tensors.items()}, dtype)
        self.tensors = tensors

    def take(self, name: str, *shape: int) -> Array:
        return jnp.asarray(self.tensors[name], jnp.int32 if name == "d2t" else self.dtype)

    def take_exact(self, name: str, *shape: int) -> Array:
        return jnp.asarray(self.tensors[name], jnp.float32)

    def take_stack(self, pattern: str, shape: Shape, axis: int, count: int) -> Array:
        pieces = jnp.split(self.take(pattern), self.expert_pieces, axis + 1)
        return self.expert_split.apply(jnp.concatenate(pieces), self.shards)


class _Survey(Weights):
    """Notes what a module asks for."""

    def __init__(self, source: str, shapes: Mapping[str, Shape]):
        super().__init__(source, shapes, jnp.float32)
        self.wanted: dict[str, Shape] = {}

    def take(self, name: str, *shape: int) -> Array:
        self.wanted[name] = shape
        return jnp.zeros(shape, jnp.int32 if name == "d2t" else self.dtype)

    def take_stack(self, pattern: str, shape: Shape, axis: int, count: int) -> Array:
        stack = super().take_stack(pattern, shape, axis, count)
        self.wanted[pattern] = (count, *shape)
        return stack

    def skip(self, *names: str) -> None:
        self.wanted |= {name: self.shapes[name] for name in names if name in self and name not in self.wanted}


@dataclasses.dataclass(frozen=True)
class DrafterSpec:
    method: str
    config: dict[str, Any]
    shapes: dict[str, Shape]  # of its tensors, without those that it borrows from the target
    taps: tuple[int, ...]
    drafts: int

    def __hash__(self) -> int:
        return hash((self.method, self.taps, self.drafts))

    @classmethod
    def of(cls, config: dict[str, Any], present: Weights, *, target: ModelConfig, drafts: int | None) -> "DrafterSpec":
        """Checks the config against the target as serving would, without making any array."""
        survey = _Survey(present.source, present.shapes)
        method = detect(config, survey)
        if method not in losses.RECIPES:
            raise ConfigError(
                f"{present.source} holds the method {method}, and only {', '.join(losses.RECIPES)} can be trained"
            )
        drafter = jax.eval_shape(lambda: load_drafter(config, survey, Decoder(_Survey("the target", {}), target)))
        check_differentiable(drafter.stack, present.source)
        if isinstance(drafter, BlockDrafter):
            if drafts not in (None, drafter.layout.drafts):
                raise ConfigError(f"drafts is {drafts}, but a block of {present.source} holds {drafter.layout.drafts}")
            drafts = drafter.layout.drafts
        elif method != "EAGLE3":
            drafts = drafts or drafter.shapes()[0].steps
        return cls(method=method, config=config, shapes=survey.wanted, taps=drafter.taps, drafts=drafts or DRAFTS)

    @property
    def position_decay(self) -> float:
        return losses.RECIPES[self.method].position_decay

    def trains(self, name: str) -> bool:
        if name == HEAD:
            return self.method in ("EAGLE3", "PEAGLE")
        return name not in (EMBEDDING, "d2t", "t2d") and not name.endswith(_SELECTION_BIAS)

    def build(self, tensors: Mapping[str, Any], target: Decoder) -> Eagle | BlockDrafter:
        """The module that serves, in the target's dtype."""
        drafter = load_drafter(self.config, Tensors(tensors, target.stack.dtype), target)
        assert isinstance(drafter, Eagle | BlockDrafter)
        leave_the_kernels(drafter.stack)
        return drafter

    def freeze(self, target: Decoder, tensors: Mapping[str, Any]) -> Frozen:
        # Only what the spec names: a new drafter's copies of the target's tensors are for the export alone.
        frozen = {name: tensors[name] for name in self.shapes if not self.trains(name) and name != "t2d"}
        frozen |= {name: frozen[name].astype(target.stack.dtype) for name in (EMBEDDING, HEAD) if name in frozen}
        placed = jax.tree.map(from_host, frozen)
        if "d2t" not in tensors:
            return Frozen(target, placed, Head.of(target))
        ids = np.arange(len(tensors["d2t"])) + tensors["d2t"]
        draft_ids = np.full(target.config.vocab_size, -1)
        draft_ids[ids] = np.arange(len(ids))
        return Frozen(target, placed, Head.of(target).restrict(jnp.asarray(ids)), from_host(draft_ids))

    def differentiate(self, model: Model, batch: Batch, weights: Float[Array, "R A S"]) -> tuple[Array, Params]:
        return losses.differentiate(self._builder(model.frozen), losses.RECIPES[self.method], model, batch, weights)

    def guess(self, model: Model, batch: Batch) -> Guesses:
        return losses.guess(self._builder(model.frozen), model.params, batch, self.drafts)

    def _builder(self, frozen: Frozen) -> losses.Build:
        return lambda params: self.build(frozen.tensors | params, frozen.target)

    def export(self, folder: Path, tensors: Mapping[str, np.ndarray], temperatures: list[float] | None = None) -> None:
        config = {**self.config, "dtype": "bfloat16", "torch_dtype": "bfloat16"}
        if temperatures:
            config[CALIBRATION] = temperatures
            write_json(folder / "confidence.json", {"temperatures": temperatures})
        if self.method == "NEXTN":
            tensors = read_model(config, "the drafter").family.mtp_as_stored(_unstacked(tensors))
        else:
            config = exports.stamped(config)
        write_drafter(folder, config, {name: np.asarray(x, _stored_dtype(name)) for name, x in tensors.items()})


def _stored_dtype(name: str) -> DTypeLike:
    if name.endswith(_SELECTION_BIAS):
        return np.float32
    return {"d2t": np.int64, "t2d": np.bool}.get(name, jnp.bfloat16)


def _unstacked(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """With a tensor for each expert."""
    apart = {name: tensor for name, tensor in tensors.items() if "*" not in name}
    for pattern in tensors.keys() - apart.keys():
        apart |= {pattern.replace("*", str(number)): matrix for number, matrix in enumerate(tensors[pattern])}
    return apart


def _read(checkpoint: Checkpoint, shapes: Mapping[str, Shape]) -> dict[str, np.ndarray]:
    def tensor(name: str, shape: Shape) -> np.ndarray:
        if "*" in name:
            return np.stack([tensor(name.replace("*", str(number)), shape[1:]) for number in range(shape[0])])
        return checkpoint.open(name, shape)((slice(None),) * len(shape))

    return {name: tensor(name, shape) for name, shape in shapes.items()}


def mtp_layer(
    settings: TrainSettings, target_json: Mapping[str, Any], checkpoint: Checkpoint, target: ModelConfig
) -> tuple[DrafterSpec, dict[str, np.ndarray]]:
    """The first MTP layer of the target's adapted checkpoint, as a drafter of its own. A quantised one is widened."""
    if target.mtp is None or f"{target.mtp.projection}.weight" not in checkpoint:
        raise ConfigError(f"method is NEXTN, but {settings.model_path} has no MTP layer")
    spec = DrafterSpec.of(exports.of_mtp_layer(target_json), checkpoint, target=target, drafts=settings.drafts)
    return spec, _read(checkpoint, spec.shapes)


def published(
    settings: TrainSettings, target: ModelConfig, *, as_first_released: bool = False
) -> tuple[DrafterSpec, dict[str, np.ndarray]]:
    """The drafter to start from, which keeps its layout. A run that release 0.1.0 began must read it as that did."""
    path = str(settings.draft_model_path)
    revision = settings.draft_model_revision
    folder = model_folder(path, revision)
    config = exports.as_trained(read_json(folder / "config.json"))
    if as_first_released:
        config = exports.as_first_released(config)
    else:
        refuse_mask_embedding(folder, path)
    if config.get("quantization_config"):
        raise ConfigError(f"{path} is quantised, so it cannot be trained: start from its 16-bit release")
    # The first names code that is not copied, and the second will no longer hold.
    config = {key: value for key, value in config.items() if key not in ("auto_map", CALIBRATION)}
    checkpoint = Checkpoint(path, jnp.float32, revision=revision)
    if exports.is_mtp_layer(config):
        read_model(config, path).adapt(checkpoint)
    spec = DrafterSpec.of(config, checkpoint, target=target, drafts=settings.drafts)
    if settings.method not in (None, spec.method):
        raise ConfigError(f"method is {settings.method}, but {path} is a {spec.method} draft")
    tensors = _read(checkpoint, spec.shapes)
    checkpoint.finish()
    if "d2t" in tensors:
        check_ids(jnp.arange(len(tensors["d2t"])) + tensors["d2t"], target.vocab_size, f"{path}: d2t")
    return spec, tensors
