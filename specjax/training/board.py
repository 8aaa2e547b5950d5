"""Shows a run's metrics in TensorBoard."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from specjax.errors import ConfigError

_TAGS = {"tokens_a_pass": "held_out/tokens_a_pass"}  # all others are under train/


class Board:
    """Without a folder it shows nothing."""

    def __init__(self, folder: str | None):
        if folder and "://" in folder:
            raise ConfigError(f"tensorboard_dir must be a local folder, got {folder}")
        if folder and not importlib.util.find_spec("tensorboardX"):
            raise ConfigError("tensorboard_dir needs tensorboardX: pip install 'specjax[train]'")
        self._folder = Path(folder).expanduser().resolve() if folder else None

    @contextlib.contextmanager
    def writing(self, first_step: int) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
        """Yields a function of a step and its metrics. TensorBoard drops what was written from `first_step` on."""
        if self._folder is None:
            yield lambda step, metrics: None
            return
        import tensorboardX

        try:
            writer = tensorboardX.SummaryWriter(str(self._folder), purge_step=first_step, flush_secs=10)
        except OSError as error:
            raise ConfigError(f"cannot write in {self._folder}: {error.strerror}") from error

        def show(step: int, metrics: Mapping[str, float]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(_TAGS.get(name, f"train/{name}"), value, step)

        with writer:
            yield show
