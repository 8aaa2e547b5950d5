"""The target of a run: a checkpoint, or weights that are in memory already."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float

from kernels_pallas.mesh import CP, DP, TP
from specjax import loading
from specjax.config.settings import Settings
from specjax.errors import ConfigError
from specjax.models.decoder import Decoder
from specjax.step.forward import leave_the_kernels
from specjax.training.design import target_tensors
from specjax.training.drafter_spec import EMBEDDING, HEAD
from specjax.training.files import digest, fingerprint
from specjax.training.settings import TrainSettings
from specjax.weights.checkpoint import Checkpoint
from specjax.weights.precision import target_precision
from specjax.weights.sharding import mesh_as_placed
from specjax.weights.source import RandomWeights


class Target:
    """The model at `model_path`. Making it reads only the config, and checks the settings against that."""

    writes_answers = True

    def __init__(self, settings: TrainSettings):
        # The kernels have no gradient, and a drafter borrows the target's head.
        self.serving = Settings(
            **settings.target(), kernels="reference", max_images=0, context_length=settings.max_length
        )
        self.model = loading.target_model(self.serving, context_setting="max_length")
        self.config = self.model.config
        self.mesh = self._mesh(settings)

    def _mesh(self, settings: TrainSettings) -> Mesh | None:
        target_precision(self.serving, self.model.format, loading.resolve_dtype(settings.dtype))  # they must agree
        mesh = mesh_as_placed(dp=settings.dp_size, cp=1, tp=settings.tp_size)
        with jax.set_mesh(mesh):  # fails now if the devices cannot share out the heads
            jax.eval_shape(lambda: Decoder(RandomWeights(settings.model_path, jnp.float32, "reference"), self.config))
        return mesh

    @functools.cached_property
    def tokenizer(self) -> Any:
        return loading.load_tokenizer(self.serving)

    @functools.cached_property
    def json(self) -> dict[str, Any]:
        return loading.target_json(self.serving)

    def fingerprint(self) -> str:
        return fingerprint(self.serving.model_path, self.serving.revision)

    def checkpoint(self, dtype: Any) -> Checkpoint:
        """Its tensors as the layers take them."""
        checkpoint = Checkpoint(self.serving.model_path, dtype, revision=self.serving.revision)
        self.model.adapt(checkpoint)
        return checkpoint

    def ends(self) -> dict[str, np.ndarray]:
        """Its embedding, final norm and head, which a new drafter starts from."""
        return target_tensors(self.checkpoint(jnp.bfloat16), self.config)

    def load(self) -> Decoder:
        """Under the mesh."""
        return loading.load_pair(self.serving, progress=True).target


class TargetInMemory(Target):
    """Weights that are loaded, and may differ from those at `model_path`. They are read, and never copied."""

    writes_answers = False

    def __init__(self, settings: TrainSettings, decoder: Decoder):
        self._decoder = decoder
        super().__init__(settings)
        for name in ("vocab_size", "hidden_size", "layers"):
            theirs = getattr(decoder.config, name)
            if theirs != getattr(self.config, name):
                raise ConfigError(f"the pair's target has {name} {theirs}, so it is not {settings.model_path}")

    def _mesh(self, settings: TrainSettings) -> Mesh | None:
        return _mesh_of(self._decoder)

    def fingerprint(self) -> str:
        with jax.set_mesh(self.mesh):
            return digest(_magnitudes(self._decoder).tolist())

    def ends(self) -> dict[str, np.ndarray]:
        decoder = self._decoder
        vocab = self.config.vocab_size
        with jax.set_mesh(self.mesh):
            head = np.asarray(decoder.head.weight[...])
            return {
                EMBEDDING: np.asarray(decoder.embed.weight[...])[:vocab],
                HEAD: (head if decoder.head.layout.outputs_first else head.T)[:vocab],
                "norm.weight": np.asarray(decoder.norm.weight[...]),
            }

    def load(self) -> Decoder:
        """Its layers keep their kernels. A drafter's gradient passes through the head, which so goes without."""
        decoder = jax.tree.map(lambda array: array, self._decoder)  # new modules around the same arrays
        leave_the_kernels(decoder.head)
        return decoder


def settings_of(decoder: Decoder) -> dict[str, Any]:
    """The settings of a run that a loaded target decides."""
    mesh = _mesh_of(decoder)
    sizes = dict.fromkeys((DP, CP, TP), 1) if mesh is None else mesh.shape
    if sizes[CP] > 1:
        raise ConfigError(f"the pair's target has cp_size {sizes[CP]}, and training has no context parallelism")
    if decoder.stack.dtype == jnp.float16:
        raise ConfigError("the pair's target is in float16, and training needs bfloat16 or float32")
    return {"dp_size": sizes[DP], "tp_size": sizes[TP], "dtype": decoder.stack.dtype.name, "quantization": None}


def _mesh_of(decoder: Decoder) -> Any:
    sharding = decoder.norm.weight[...].sharding
    return sharding.mesh if isinstance(sharding, NamedSharding) else None


@jax.jit
def _magnitudes(decoder: Decoder) -> Float[Array, "arrays"]:
    return jnp.stack([jnp.abs(array.astype(jnp.float32)).sum() for array in jax.tree.leaves(decoder)])
