"""A drafter as its checkpoint holds it: a published layout's config, and tensors under that layout's names."""

import dataclasses
import math
import zlib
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
from specjax.drafters.block_layouts import CALIBRATION, spread_layers
from specjax.drafters.detect import detect, load_drafter
from specjax.drafters.eagle import Eagle
from specjax.drafters.head import Head, check_ids
from specjax.drafters.options import refuse_mask_embedding
from specjax.errors import ConfigError
from specjax.layers.attention import AttentionConfig
from specjax.models.config import ModelConfig
from specjax.models.config_file import with_text_config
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
_DRAFTS = 7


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
        return cls(method=method, config=config, shapes=survey.wanted, taps=drafter.taps, drafts=drafts or _DRAFTS)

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


def designed(
    settings: TrainSettings, target_json: Mapping[str, Any], mask_token: int, *, with_defaults: bool = True
) -> DrafterSpec:
    """A new drafter with the target's layer shape: EAGLE-3 in SpecForge's layout, and the others in DeepSpec's.

    `with_defaults` says whether the target's family fills in the keys that its config leaves out.
    """
    family, target, _ = read_model(target_json, settings.model_path)
    if any(tap >= target.layers for tap in settings.tap_list):
        raise ConfigError(f"taps are {settings.taps}, but the target's layers are 0 to {target.layers - 1}")
    config = _layer_shape(target, family.config if with_defaults else with_text_config(target_json))
    drafts = settings.drafts or _DRAFTS
    present: dict[str, Shape] = {}
    ids = [tap - 1 for tap in settings.tap_list]  # both layouts count layers' outputs
    if settings.method == "EAGLE3":
        size = settings.draft_vocab_size or min(32000, target.vocab_size)
        if size > target.vocab_size:
            raise ConfigError(f"draft_vocab_size is {size}, but the target has only {target.vocab_size} tokens")
        config |= {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1}
        config |= {"draft_vocab_size": size, "ttt_length": drafts}
        if ids:
            config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": ids, "use_aux_hidden_state": True}
            config = exports.literal(config)
        present = {"midlayer.hidden_norm.weight": (), HEAD: (), "d2t": (), "t2d": (target.vocab_size,)}
    else:
        layers = settings.layers or 5
        is_dspark = settings.method == "DSPARK"
        config |= {
            "architectures": ["Qwen3DSparkModel"],
            "model_type": "qwen3",
            "num_hidden_layers": layers,
            "layer_types": ["full_attention"] * layers,
            "num_target_layers": target.layers,
            "target_layer_ids": ids or spread_layers(layers, target.layers),
            "block_size": drafts,
            "mask_token_id": mask_token if settings.mask_token_id is None else settings.mask_token_id,
            "num_anchors": settings.anchors,
            "markov_rank": (settings.markov_rank or 256) if is_dspark else 0,
            "enable_confidence_head": is_dspark,
        }
        if is_dspark:
            config |= {"markov_head_type": "vanilla", "confidence_head_with_markov": True}
    return DrafterSpec.of(config, Weights("the new drafter", present, jnp.float32), target=target, drafts=drafts)


def _layer_shape(target: ModelConfig, keys: Mapping[str, Any]) -> dict[str, Any]:
    """The config of grouped-query layers that are as wide as the target's. `keys` is the target's own config."""
    attentions = target.parts(AttentionConfig)
    if attentions:
        heads = attentions[0].num_heads
        kv_heads = attentions[0].num_kv_heads
        head_dim = attentions[0].head_dim
    else:  # heads of the usual size, in the usual groups
        head_dim = min(128, target.hidden_size // 4 * 2)
        heads = target.hidden_size // head_dim
        kv_heads = math.gcd(heads, 8)
    ends = {key: keys[key] for key in ("bos_token_id", "eos_token_id") if key in keys}
    return {
        **_drafter_rope(keys),
        **ends,
        "vocab_size": target.vocab_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": target.intermediate_size,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": target.norm_eps,
        "max_position_embeddings": keys.get("max_position_embeddings", target.context_length),
        "attention_bias": False,
        "tie_word_embeddings": False,
    }


def _drafter_rope(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The RoPE of the target's layers that see the whole context, but over a whole head and with one set of factors."""
    rope = {key: keys[key] for key in ("rope_theta", "rope_scaling", "rope_parameters") if key in keys}
    for key in ("rope_scaling", "rope_parameters"):
        options = rope.get(key)
        if not options:
            continue
        options = options.get("full_attention") or options
        if "short_factor" in options:  # LongRoPE's factors are fitted to the target's own heads
            options = {"rope_type": "default", "rope_theta": options.get("rope_theta") or keys.get("rope_theta")}
        share = options.get("partial_rotary_factor") or keys.get("partial_rotary_factor") or 1
        rope[key] = options if share == 1 else options | {"partial_rotary_factor": 1}
        if "rope_theta" in rope and options.get("rope_theta"):  # a default beside it would mislead older readers
            rope["rope_theta"] = options["rope_theta"]
    return rope


def target_tensors(weights: Weights, config: ModelConfig) -> dict[str, np.ndarray]:
    """The target's embedding, head and final norm, from a source that its family has adapted."""
    shape = (config.vocab_size, config.hidden_size)
    embedding = np.asarray(weights.take(EMBEDDING, *shape))
    head = embedding if config.tie_word_embeddings and HEAD not in weights else np.asarray(weights.take(HEAD, *shape))
    gains = np.asarray(weights.take(f"{config.final_norm}.weight", config.hidden_size))
    return {EMBEDDING: embedding, HEAD: head, "norm.weight": gains}


def first_tensors(
    spec: DrafterSpec, target: Mapping[str, np.ndarray], counts: np.ndarray, seed: int
) -> dict[str, np.ndarray]:
    """Random layers under the target's own final norm and head. `counts` says how often answers hold each token."""

    def draw(name: str, shape: Shape) -> np.ndarray:
        if len(shape) == 1:
            is_gain = name.endswith(".weight")
            return np.ones(shape, np.float32) if is_gain else np.zeros(shape, np.float32)
        noise = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape, np.float32)
        if "markov_w1" in name:
            return noise
        if "markov_w2" in name:  # the Markov term starts at nothing, as a low-rank adapter does
            return np.zeros_like(noise)
        return noise * np.float32((3 * shape[1]) ** -0.5)

    given: dict[str, np.ndarray] = {"norm.weight": target["norm.weight"].astype(np.float32)}
    if "d2t" in spec.shapes:
        ids = np.sort(np.argsort(-counts, kind="stable")[: spec.shapes["d2t"][0]])
        given |= {HEAD: target[HEAD][ids].astype(np.float32), "d2t": (ids - np.arange(len(ids))).astype(np.int32)}
        given["t2d"] = np.isin(np.arange(len(counts)), ids)
    else:  # DeepSpec's layout stores copies
        given |= {name: target[name] for name in (EMBEDDING, HEAD)}
    return given | {name: draw(name, shape) for name, shape in spec.shapes.items() if name not in given}
