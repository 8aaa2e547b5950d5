"""Reads the prompts, and has the engine write the target's own answers to them."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import queue
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from specjax.bench.workload import prompt_ids
from specjax.engine.engine import Engine
from specjax.errors import ConfigError, EngineError
from specjax.prompts import read_prompts
from specjax.training.files import digest, replacing
from specjax.training.settings import TrainSettings

log = logging.getLogger(__name__)

VERSION = 1  # of the answer files; it is part of their names
_SHARD = 1024  # answers in a file, and so the most that a kill loses


class Conversation(NamedTuple):
    tokens: np.ndarray  # the prompt, and then the answer
    prompt_length: int


def permutation(size: int, seed: int) -> list[int]:
    """A shuffle that stored runs depend on. NumPy guarantees PCG64's bits across versions, but not its own shuffles."""
    bits, order = np.random.PCG64(seed), list(range(size))
    words = (raw >> shift for raw in (int(bits.random_raw()) for _ in itertools.count()) for shift in (0, 32))
    for i in range(size - 1, 0, -1):
        while (j := next(words) % (1 << i.bit_length())) > i:
            pass
        order[i], order[j] = order[j], order[i]
    return order


def split_prompts(settings: TrainSettings, tokenizer: Any, vocab: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The distinct prompts' ids: those to train on, and those held out."""
    distinct, long = {}, []
    prompts = read_prompts(Path(settings.data).expanduser())
    for prompt in tqdm(prompts, "Tokenising", unit="prompt", delay=5, leave=False):
        ids = np.asarray(prompt_ids(tokenizer, prompt), np.int32)
        if not len(ids) or ids.max() >= vocab:
            raise ConfigError(f"{prompt.place}: the prompt has no tokens, or one that the model lacks")
        if len(ids) + 2 <= settings.max_length:
            distinct[ids.tobytes()] = ids
        elif settings.skip_long_prompts:
            long.append(prompt.place)
        else:
            raise ConfigError(
                f"{prompt.place}: the prompt's {len(ids)} tokens leave no room for an answer in {settings.max_length}: "
                "raise max_length, or set skip_long_prompts"
            )
    if long:
        log.warning("Left out %d prompts that are too long, the first at %s", len(long), long[0])
    if repeats := len(prompts) - len(long) - len(distinct):
        log.info("Left out %d repeated prompts", repeats)
    if len(distinct) <= settings.held_out:
        raise ConfigError(
            f"{settings.data} has {len(distinct)} usable prompts, and held_out is {settings.held_out}: "
            "none is left to train on"
        )
    kept = list(distinct.values())
    kept = [kept[i] for i in permutation(len(kept), settings.seed)]
    return kept[settings.held_out :], kept[: settings.held_out]


@dataclasses.dataclass
class Answerer(contextlib.ExitStack):
    """Keeps answers in files that are named after all that decides them. Starts an engine only if one is missing."""

    settings: TrainSettings
    folder: Path
    target: str  # the model's fingerprint

    def __post_init__(self) -> None:
        super().__init__()

    @functools.cached_property
    def engine(self) -> Engine:
        settings = self.settings
        sizes = {name: getattr(settings, name) for name in ("max_running_requests", "dp_size", "tp_size")}
        sizes |= {"context_length": settings.max_length, "max_queued_requests": _SHARD}
        options: dict = settings.target() | sizes | {"disable_logit_features": True, "log_interval": 0, "max_images": 0}
        return self.enter_context(Engine(**options, progress=True))

    def answer(self, prompts: Sequence[np.ndarray], temperature: float) -> list[Conversation]:
        conversations, settings = [], self.settings
        for first in range(0, len(prompts), _SHARD):
            shard = prompts[first : first + _SHARD]
            params = [
                {
                    "max_new_tokens": min(settings.max_new_tokens, settings.max_length - len(prompt)),
                    "temperature": temperature,
                    "sampling_seed": (settings.seed << 32) + first + i,
                }
                for i, prompt in enumerate(shard)
            ]
            key = digest([self.target, settings.dtype, params, *(prompt.tobytes() for prompt in shard)])
            file = self.folder / f"answers-{VERSION}-{key}.npz"
            if not file.exists():
                _write(file, self._generate(shard, params, first, len(prompts)))
            for prompt, answer in zip(shard, _read(file), strict=True):
                conversations.append(Conversation(np.concatenate([prompt, answer]), len(prompt)))
        return conversations

    def _generate(self, prompts: Sequence[np.ndarray], params: list[dict], done: int, total: int) -> list[list[int]]:
        parts: queue.SimpleQueue = queue.SimpleQueue()
        answers: list[list[int]] = [[] for _ in prompts]
        requests = [self.engine.prepare(ids.tolist(), options) for ids, options in zip(prompts, params, strict=True)]
        self.engine.submit(requests, lambda index, part: parts.put((index, part)))
        with tqdm(desc="Answering", total=total, initial=done, unit="prompt", leave=False) as bar:
            for _ in requests:
                reason = None
                while not reason:
                    index, part = parts.get()
                    answers[index] += part["output_ids"]
                    reason = part["meta_info"]["finish_reason"]
                if reason["type"] == "abort":
                    raise EngineError(reason["message"])
                bar.update()
        return answers


def _write(file: Path, answers: list[list[int]]) -> None:
    with replacing(file) as partial, partial.open("wb") as out:
        np.savez(out, tokens=np.concatenate(answers, dtype=np.int32), ends=np.cumsum([len(a) for a in answers]))


def _read(file: Path) -> list[np.ndarray]:
    try:
        with np.load(file) as stored:
            return np.split(stored["tokens"], stored["ends"][:-1])
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise ConfigError(f"cannot read {file}: {error}. Delete it, and its answers are written again") from error
