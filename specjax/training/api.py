"""The trainer as a function."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from specjax.drafters.own import OwnDrafter
from specjax.errors import ConfigError
from specjax.step.state import Pair
from specjax.training import target
from specjax.training.loop import Trained, train
from specjax.training.settings import TrainSettings


def train_drafter(
    model_path: str | os.PathLike,
    *,
    data: str | os.PathLike | Iterable[Mapping[str, Any]],
    output: str | os.PathLike,
    drafter: OwnDrafter | str | None = None,
    pair: Pair | None = None,
    **settings: Any,
) -> Trained:
    """Runs `specjax train`, whose flags are its keywords. The same call resumes a run that was stopped.

    `data` may be the records themselves, and `drafter` a class with a `loss`. With a `pair`, such as `engine.pair`, its
    target's weights stand in for those at `model_path`.
    """
    values = {"model_path": model_path, "data": data, "output": output, "drafter": drafter, **settings}
    records = None
    if not isinstance(data, str | os.PathLike):
        if isinstance(data, Mapping) or not isinstance(data, Iterable):
            raise ConfigError(f"data must be a path or a list of records, got a {type(data).__name__}")
        records = list(data)
        values["data"] = "data"  # as errors name it
    if drafter is not None and not isinstance(drafter, str):
        values["drafter"] = getattr(drafter, "__name__", type(drafter).__name__)
    if pair is not None:
        if not isinstance(pair, Pair):
            raise ConfigError(f"pair must be an engine's pair or what specjax.load gives, got a {type(pair).__name__}")
        for name, value in target.settings_of(pair.target).items():
            if settings.get(name) not in (None, "auto", value):
                raise ConfigError(f"{name} is {settings[name]}, but the pair's target is loaded already: leave it out")
            values[name] = value
    return train(
        TrainSettings.from_dict(values),
        records=records,
        drafter=None if isinstance(drafter, str) else drafter,
        decoder=None if pair is None else pair.target,
    )
