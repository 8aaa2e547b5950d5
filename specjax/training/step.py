"""The training step: the target's features, the gradient of the loss, and AdamW on float32 master weights."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from kernels_pallas.backend import native_backend
from specjax.models.decoder import Decoder
from specjax.step.kernel_guard import guarded
from specjax.training.features import Features, read
from specjax.training.objective import Batch, Guesses, Model, Objective, Params
from specjax.training.placement import by_rows, from_host, in_place
from specjax.training.rows import Rows
from specjax.training.settings import TrainSettings


class TrainState(NamedTuple):
    params: Params
    optimizer: Any


class _AdamW(NamedTuple):
    rate: float
    warmup_steps: int
    steps: int
    max_gradient_norm: float

    def build(self) -> Any:
        first_rate = self.rate / (self.warmup_steps + 1)
        schedule = optax.warmup_cosine_decay_schedule(first_rate, self.rate, self.warmup_steps, self.steps)
        adam = optax.adamw(schedule, b1=0.9, b2=0.95, weight_decay=0)
        return optax.chain(optax.clip_by_global_norm(self.max_gradient_norm), adam)


class Trainer:
    """The steps of one run. Make and use it under the run's mesh."""

    def __init__(self, settings: TrainSettings, spec: Objective, target: Decoder, tensors: Mapping[str, Any]):
        self.settings = settings
        self.spec = spec
        self.frozen = spec.freeze(target, tensors)
        self._decay = (settings.position_decay or spec.position_decay) ** np.arange(spec.drafts)
        self._adamw = _AdamW(
            rate=settings.learning_rate,
            warmup_steps=int(settings.warmup * settings.steps),
            steps=settings.steps,
            max_gradient_norm=settings.max_gradient_norm,
        )

    def start(self, tensors: Mapping[str, Any]) -> TrainState:
        params = {name: from_host(x) for name, x in tensors.items() if self.spec.trains(name)}
        return TrainState(params, _first_moments(self._adamw, params))

    def gradient(self, params: Params, rows: Rows, anchors: Int[np.ndarray, "B A"]) -> tuple[Float[Array, ""], Params]:
        """The weighted mean loss of a whole batch and its gradient, however many rows run at once."""
        following = np.take_along_axis(rows.following, anchors, 1)
        weights = np.where(np.arange(len(self._decay)) < following[..., None], self._decay, 0)
        weights = (weights / weights.sum()).astype(np.float32)
        total = _zeros(params)
        size = self.settings.rows_at_once
        for first in range(0, len(anchors), size):
            part = slice(first, first + size)
            own_rows = Rows(*(x[part] for x in rows))
            batch = Batch(own_rows, self.features(own_rows), jnp.asarray(anchors[part]))
            total = _add_gradient(self.spec, total, Model(params, self.frozen), batch, weights[part])
        return total

    def step(
        self, state: TrainState, rows: Rows, anchors: Int[np.ndarray, "B A"]
    ) -> tuple[TrainState, dict[str, float]]:
        """Consumes the state."""
        loss, gradient = self.gradient(state.params, rows, anchors)
        state, norm = _update(self._adamw, state, gradient)
        return state, {"loss": float(loss), "gradient_norm": float(norm)}

    def features(self, rows: Rows) -> Features:
        attention_backend, _ = guarded(native_backend(jax.local_devices()[0]).backend)
        return read(self.frozen.target, rows, self.spec.taps, backend=attention_backend)

    def guess(self, params: Params, rows: Rows, features: Features, anchors: Int[np.ndarray, "B A"]) -> Guesses:
        batch = Batch(rows, features, jnp.asarray(anchors))
        return jax.device_get(_guess(self.spec, Model(params, self.frozen), batch))


# The programs belong to no trainer, so that a loop which refreshes a drafter again and again compiles them once.


@functools.partial(jax.jit, static_argnames="adamw")
def _first_moments(adamw: _AdamW, params: Params) -> Any:
    return in_place(adamw.build().init(params))


@jax.jit
def _zeros(params: Params) -> tuple[Array, Params]:
    return in_place((jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)))


@functools.partial(jax.jit, static_argnames="spec", donate_argnames="total")
def _add_gradient(
    spec: Objective, total: tuple[Array, Params], model: Model, batch: Batch, weights: Float[Array, "R A S"]
) -> tuple[Array, Params]:
    return in_place(jax.tree.map(jnp.add, total, by_rows(spec.differentiate, summed=True)(model, batch, weights)))


@functools.partial(jax.jit, static_argnames="adamw", donate_argnames="state")
def _update(adamw: _AdamW, state: TrainState, gradient: Params) -> tuple[TrainState, Array]:
    updates, optimizer = adamw.build().update(gradient, state.optimizer, state.params)
    return in_place(TrainState(optax.apply_updates(state.params, updates), optimizer)), optax.tree.norm(gradient)


@functools.partial(jax.jit, static_argnames="spec")
def _guess(spec: Objective, model: Model, batch: Batch) -> Guesses:
    return by_rows(spec.guess)(model, batch)
