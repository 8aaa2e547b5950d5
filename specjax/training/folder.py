"""A run's folder: who owns it, its checkpoints and its metrics."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from specjax.errors import ConfigError
from specjax.training.files import PARTIAL, replacing, write_json
from specjax.training.step import TrainState
from specjax.weights.hub import read_json

VERSION = 1  # of `run.json` and the checkpoints beside it
_RUN = "run.json"
_BEST = "best"


@contextlib.contextmanager
def claim(path: Path, identity: Mapping[str, Any], defaults: Mapping[str, Any]) -> Iterator["RunFolder"]:
    """Locks the folder and yields it, if it is new, empty or this very run's. Any other is refused untouched.

    A stored run that predates a setting counts as having used that setting's value in `defaults`. One that was given
    fewer steps goes on, and keeps the new number.
    """
    try:
        path.mkdir(parents=True, exist_ok=True)
        handle = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise ConfigError(f"cannot use {path} as the output folder: {error.strerror}") from error
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"another process is training in {path}") from None
        if (path / _RUN).exists():
            _go_on(path, identity, defaults)
        elif any(not file.match(f"{_RUN}.*{PARTIAL}") for file in path.iterdir()):
            raise ConfigError(f"{path} is not empty, and holds no training run: choose another output folder")
        else:
            write_json(path / _RUN, {"version": VERSION, "run": identity})
        for file in [*path.glob(f"*{PARTIAL}"), *path.glob(f"{_BEST}/*{PARTIAL}")]:
            file.unlink()
        yield RunFolder(path)
    finally:
        os.close(handle)


def predates(path: Path, key: str) -> bool:
    """Whether the folder holds a run whose identity lacks this key."""
    if not os.path.isfile(path / _RUN):
        return False
    identity = read_json(path / _RUN).get("run")
    return isinstance(identity, dict) and key not in identity


def _check_version(path: Path, stored: Mapping[str, Any]) -> None:
    if stored.get("version") != VERSION:
        raise ConfigError(f"{path} has version {stored.get('version')!r}, and this specjax reads version {VERSION}")


def _go_on(path: Path, identity: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    stored = read_json(path / _RUN)
    _check_version(path / _RUN, stored)
    if not isinstance(stored.get("run"), dict):
        raise ConfigError(f"{path / _RUN} describes no run")
    steps = stored["run"].get("steps")
    is_longer = isinstance(steps, int) and identity.get("steps", steps) > steps
    for name, value in identity.items():
        theirs = stored["run"].get(name, defaults.get(name))
        if theirs != value and not (name == "steps" and is_longer):
            raise ConfigError(
                f"{path} holds a different run, whose {name} is {theirs} and not {value}: choose another output folder"
            )
    if is_longer:
        write_json(path / _RUN, stored | {"run": stored["run"] | {"steps": identity["steps"]}})


class RunFolder:
    def __init__(self, path: Path):
        self.path = path
        self._checkpoints = path.resolve() / "checkpoints"
        self._metrics = path / "metrics.jsonl"
        self.best = path / _BEST  # an export
        self._best_figure = self.best / "held_out.json"

    def best_figure(self) -> float:
        """The tokens a pass of the export in `best`, or 0."""
        return read_json(self._best_figure).get("tokens_a_pass", 0) if self._best_figure.exists() else 0

    def mark_best(self, step: int, tokens_a_pass: float) -> None:
        write_json(self._best_figure, {"step": step, "tokens_a_pass": tokens_a_pass})

    def latest(self) -> int:
        """The step of the newest whole checkpoint, or 0. orbax gives a checkpoint its name only once it is whole."""
        return max((int(file.name) for file in self._checkpoints.glob("*") if file.name.isdecimal()), default=0)

    def save(self, step: int, state: TrainState) -> None:
        """Writes a checkpoint, and only then deletes the older ones and any that a kill cut short."""
        try:
            with ocp.StandardCheckpointer() as checkpointer:
                checkpointer.save(self._checkpoints / str(step), state, custom_metadata={"version": VERSION})
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot write a checkpoint in {self._checkpoints}: {error}") from error
        for old in self._checkpoints.glob("[0-9]*"):
            if old.name != str(step):
                shutil.rmtree(old)

    def restore(self, step: int, like: TrainState) -> TrainState:
        """The state at this step, on the devices where `like` lies. It frees the arrays of `like` first."""
        path = self._checkpoints / str(step)
        abstract_state = jax.tree.map(ocp.utils.to_shape_dtype_struct, like)
        jax.tree.map(lambda x: x.delete(), like)
        try:
            with ocp.StandardCheckpointer() as checkpointer:
                _check_version(path, checkpointer.metadata(path).custom_metadata or {})
                return checkpointer.restore(path, abstract_state)
        except ConfigError:
            raise
        except Exception as error:  # orbax passes on whatever its storage library raises
            raise ConfigError(f"cannot read {path}: {str(error)[:300]}") from error

    def metrics(self) -> list[dict[str, Any]]:
        lines = self._metrics.read_bytes().splitlines() if self._metrics.exists() else []
        records = []
        for line in lines:
            with contextlib.suppress(ValueError):  # a kill may have cut the last line short
                records.append(json.loads(line))
        return records

    def rewind(self, step: int) -> None:
        """Drops the metrics of the later steps, which are about to run again."""
        kept = [record for record in self.metrics() if record["step"] <= step]
        with replacing(self._metrics) as partial:
            partial.write_text("".join(json.dumps(record) + "\n" for record in kept))

    def record(self, metrics: Mapping[str, Any]) -> None:
        try:
            with self._metrics.open("a") as file:
                file.write(json.dumps(metrics) + "\n")
        except OSError as error:
            raise ConfigError(f"cannot write {self._metrics}: {error.strerror}") from error

    def plot(self) -> None:
        from matplotlib.figure import Figure  # slow to import, and needed only here

        records = self.metrics()
        figure = Figure(figsize=(9, 3.2), layout="constrained")
        panels = (("loss", "training loss", ""), ("tokens_a_pass", "held-out tokens a pass", "o"))
        for axes, (key, label, marker) in zip(figure.subplots(1, 2), panels, strict=True):
            points = [record for record in records if key in record]
            axes.plot([point["step"] for point in points], [point[key] for point in points], marker=marker)
            axes.set(xlabel="step", ylabel=label)
        with replacing(self.path / "metrics.png") as partial:
            figure.savefig(partial, format="png", dpi=100)
