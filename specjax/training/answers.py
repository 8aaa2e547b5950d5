"""Has the engine write the target's own answers to the prompts that came without one."""

import contextlib
import dataclasses
import functools
import queue
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from specjax.engine.engine import Engine
from specjax.errors import ConfigError, EngineError
from specjax.training.files import digest, replacing
from specjax.training.rows import Conversation
from specjax.training.settings import TrainSettings

VERSION = 1  # of the answer files; it is part of their names
_SHARD = 1024  # answers in a file, and so the most that a kill loses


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

    def answer(self, conversations: Sequence[Conversation], temperature: float) -> list[Conversation]:
        prompts = [conversation.tokens for conversation in conversations if not conversation.is_answered]
        written = iter(self._answer(prompts, temperature))
        return [conversation if conversation.is_answered else next(written) for conversation in conversations]

    def _answer(self, prompts: Sequence[np.ndarray], temperature: float) -> list[Conversation]:
        settings = self.settings
        precision = (settings.dtype, settings.quantization) if settings.quantization else settings.dtype
        conversations = []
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
            key = digest([self.target, precision, params, *(prompt.tobytes() for prompt in shard)])
            file = self.folder / f"answers-{VERSION}-{key}.npz"
            if not file.exists():
                _write(file, self._generate(shard, params, done=first, total=len(prompts)))
            for prompt, answer in zip(shard, _read(file), strict=True):
                conversations.append(Conversation(np.concatenate([prompt, answer]), len(prompt)))
        return conversations

    def _generate(self, prompts: Sequence[np.ndarray], params: list[dict], *, done: int, total: int) -> list[list[int]]:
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
