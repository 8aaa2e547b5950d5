"""A whole run: check the inputs, have the answers written, train, calibrate and export."""

import gc
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from specjax import loading
from specjax.drafters.own import OwnDrafter
from specjax.errors import ConfigError
from specjax.models.decoder import Decoder
from specjax.training import beginning
from specjax.training.answers import Answerer
from specjax.training.board import Board
from specjax.training.data import Split, read_data
from specjax.training.files import fingerprint
from specjax.training.folder import RunFolder, claim, predates
from specjax.training.held_out import Rounds, calibrate, replay
from specjax.training.rows import Packed
from specjax.training.settings import TrainSettings
from specjax.training.step import Trainer, TrainState
from specjax.training.target import Target, TargetInMemory

log = logging.getLogger(__name__)

# A run stores no design. One that lacks this key was designed without its target family's defaults, and resumes so.
_FAMILY_DEFAULTS = "family defaults"


class Trained(NamedTuple):
    folder: Path  # of the drafter
    tokens_a_pass: float | None  # of a greedy chain on the held-out answers, if there are any


def train(
    settings: TrainSettings,
    *,
    records: Sequence[Any] | None = None,
    drafter: OwnDrafter | None = None,
    decoder: Decoder | None = None,
) -> Trained:
    """The keywords stand in for what the settings name: the data, a user's drafter, and the target's weights."""
    loading.prepare_jax()
    board = Board(settings.tensorboard_dir)
    target = Target(settings) if decoder is None else TargetInMemory(settings, decoder)
    data = read_data(settings, target, records)
    output = Path(settings.output).expanduser()
    with_defaults = not predates(output, _FAMILY_DEFAULTS)
    begin = beginning.plan(settings, target, drafter, with_defaults=with_defaults)
    if settings.export_only and not RunFolder(output).latest():
        raise ConfigError(f"export_only is set, but {output} holds no checkpoint")

    start_from = settings.draft_model_path and fingerprint(settings.draft_model_path, settings.draft_model_revision)
    of_target = target.fingerprint()
    identity = settings.identity() | {"target": of_target, "first drafter": start_from, "data": data.digest()}
    if with_defaults:
        identity[_FAMILY_DEFAULTS] = True
    if settings.export_only:
        del identity["steps"]  # none is taken, so the run keeps its own number
    with claim(output, identity, settings.defaults()) as folder:
        data = _answered(data, settings, of_target)
        gc.collect()  # the engine's weights go before the trainer's come
        packed, held = (Packed(part, settings.max_length, settings.seed) for part in data)
        if not len(packed) or (data.held_out and not len(held)):
            raise ConfigError("the answers end after one token, so there is nothing to draft")
        with jax.set_mesh(target.mesh):
            loaded = target.load()
            spec, tensors = begin(loaded, data.training)
            log.info(
                "Training %s on %d answers of %d tokens in all, for %.1f epochs",
                spec.method,
                len(data.training),
                sum(int(conversation.in_answer.sum()) for conversation in data.training),
                settings.steps * settings.batch_size / len(packed),
            )
            run = _Run(Trainer(settings, spec, loaded, tensors), tensors, folder=folder, packed=packed, held=held)
            return run.finish(run.train(board))


def _answers_folder(settings: TrainSettings) -> Path:
    return Path(settings.answers or Path(settings.output, "answers")).expanduser()


def _answered(data: Split, settings: TrainSettings, target: str) -> Split:
    with Answerer(settings, _answers_folder(settings), target) as answerer:
        held_out = answerer.answer(data.held_out, 0.0)
        return Split(training=answerer.answer(data.training, settings.temperature), held_out=held_out)


@dataclass
class _Run:
    trainer: Trainer
    tensors: dict[str, Any]  # the drafter's at the start, with those that do not train
    folder: RunFolder
    packed: Packed
    held: Packed

    def train(self, board: Board) -> TrainState:
        """From the newest checkpoint, if there is one."""
        settings = self.trainer.settings
        state = self.trainer.start(self.tensors)
        done = self.folder.latest()
        if done:
            log.info("%s step %d", "Exporting" if settings.export_only else "Resuming from", done)
            state = self.folder.restore(done, state)
        if settings.export_only:
            return state
        self.folder.rewind(done)
        shown: dict[str, str] = {}
        steps = range(done + 1, settings.steps + 1)
        bar = tqdm(steps, "Training", settings.steps, initial=done, unit="step", mininterval=1)
        with bar, board.writing(first_step=done + 1) as show:
            for step in bar:
                state, metrics = self._step(state, step)
                is_last = step == settings.steps
                if len(self.held) and (is_last or step % settings.eval_every == 0):
                    metrics["tokens_a_pass"] = self._evaluate(state, step)
                self.folder.record({"step": step, **metrics})
                show(step, metrics)
                if is_last or step % settings.checkpoint_every == 0:
                    self.folder.save(step, state)
                shown |= {key: f"{metrics[key]:.2f}" for key in ("loss", "tokens_a_pass") if key in metrics}
                bar.set_postfix(shown, refresh=False)
        return state

    def finish(self, state: TrainState) -> Trained:
        rounds = replay(self.trainer, state.params, self.held) if len(self.held) else None
        self._export(self.folder.path, state, rounds)
        self.folder.plot()
        if rounds is not None:
            self._keep_if_best(state, self.folder.latest(), rounds)  # the option may be new since that step
            log.info("Held out: %.2f tokens a pass with a chain of %d", rounds.tokens_a_pass, self.trainer.spec.drafts)
        settings = self.trainer.settings
        own = f"--speculative-drafter {settings.drafter} " if settings.drafter else ""
        log.info("Serve it with %s--speculative-draft-model-path %s", own, self.folder.path)
        return Trained(self.folder.path, None if rounds is None else rounds.tokens_a_pass)

    def _step(self, state: TrainState, step: int) -> tuple[TrainState, dict[str, float]]:
        settings = self.trainer.settings
        start = time.perf_counter()
        rows, anchors = self.packed.batch(step - 1, settings.batch_size, settings.anchors)
        state, metrics = self.trainer.step(state, rows, anchors)
        if not all(map(math.isfinite, metrics.values())):
            raise ConfigError(
                f"the loss or its gradient is not finite at step {step}: try a lower learning_rate and a new output "
                f"folder, with answers set to {_answers_folder(settings)} to keep any that the target wrote"
            )
        tokens = np.count_nonzero(rows.positions) + np.count_nonzero(rows.positions == 1)
        return state, metrics | {"tokens_per_second": round(tokens / (time.perf_counter() - start), 1)}

    def _evaluate(self, state: TrainState, step: int) -> float:
        rounds = replay(self.trainer, state.params, self.held)
        self._keep_if_best(state, step, rounds)
        return rounds.tokens_a_pass

    def _keep_if_best(self, state: TrainState, step: int, rounds: Rounds) -> None:
        if self.trainer.settings.keep_best and rounds.tokens_a_pass > self.folder.best_figure():
            self._export(self.folder.best, state, rounds)
            self.folder.mark_best(step, rounds.tokens_a_pass)

    def _export(self, folder: Path, state: TrainState, rounds: Rounds | None) -> None:
        temperatures = None
        if rounds is not None and rounds.odds is not None:
            temperatures, before, after = calibrate(rounds)
            log.info("Calibration error on the held-out rounds: %.3f, and %.3f once fitted to them", before, after)
        self.trainer.spec.export(folder, self.tensors | jax.device_get(state.params), temperatures)
