"""Turns a run's records into token ids, and sets some prompts aside. A record is a prompt, perhaps with its answer."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int
from tqdm.auto import tqdm

from specjax import prompts
from specjax.engine.inputs.encode import encode
from specjax.engine.inputs.prompt_ids import naming, prompt_ids
from specjax.errors import ConfigError
from specjax.training.files import digest
from specjax.training.rows import Conversation
from specjax.training.settings import TrainSettings
from specjax.training.target import Target
from specjax.weights.hub import read_json

log = logging.getLogger(__name__)

_ANSWER_KEYS = ("output_ids", "loss_mask", "labels")  # each says where the answer is, in its own way
_IGNORED_LABEL = -100


class Split(NamedTuple):
    """The distinct conversations. Those that the target is to answer have only their prompts."""

    training: list[Conversation]
    held_out: list[Conversation]

    def digest(self) -> str:
        """What a run's folder stores as its `data`."""
        return digest(map(_key, (*self.held_out, *self.training)))


def read_data(settings: TrainSettings, target: Target, records: Sequence[Any] | None = None) -> Split:
    """Of the records, or else of the settings' files."""

    def read(*, as_first_released: bool) -> Split:
        if records is None:
            placed = prompts.read_records(Path(settings.data).expanduser(), tables_as_lines=as_first_released)
        else:
            placed = ((f"data[{number}]", record) for number, record in enumerate(records))
        return _split(_conversations(placed, settings, target, with_tools=not as_first_released), settings)

    stored = _stored_data(settings)
    if not stored:
        return read(as_first_released=False)
    # Release 0.1.0 left out tools, calls and a record's `system`, and took a table's lines for prompts.
    # A run that it began goes on with the same ids.
    with contextlib.suppress(ConfigError):  # then that is not how the run read them
        split = read(as_first_released=True)
        if split.digest() == stored:
            return split
    return read(as_first_released=False)


def _stored_data(settings: TrainSettings) -> str | None:
    """The digest of the data of the run in the output folder, if there is one."""
    file = Path(settings.output).expanduser() / "run.json"
    run = read_json(file).get("run") if file.is_file() else None
    return run.get("data") if isinstance(run, dict) else None


def _conversations(
    records: Iterable[tuple[str, Any]], settings: TrainSettings, target: Target, *, with_tools: bool
) -> Iterator[tuple[str, Conversation]]:
    """Each with its place."""
    vocab = target.config.vocab_size
    empty = []
    with_unused_ids = []
    for place, record in tqdm(records, "Tokenising", unit="prompt", delay=5, leave=False):
        if _is_read_as_ids(record, settings.given_answers):
            conversation = _of_ids(record, place, vocab)
        else:
            prompt = prompts.from_record(record, place, with_tools=with_tools, with_answer=settings.given_answers)
            if prompt is None:
                empty.append(place)
                continue
            conversation = _of_text(prompt, target.tokenizer, vocab)
            if record.get("output_ids") is not None:
                with_unused_ids.append(place)
        if not conversation.is_answered and settings.given_answers:
            raise ConfigError(f"{place}: given_answers is set, but the record has none of {', '.join(_ANSWER_KEYS)}")
        if not conversation.is_answered and not target.writes_answers:
            raise ConfigError(
                f"{place}: a pair's target writes no answers. Give the record its output_ids, or set given_answers"
            )
        yield place, conversation
    prompts.warn_of_empty(empty, "answered user text" if settings.given_answers else "user text")
    if with_unused_ids:
        log.warning(
            "%d records are read as text, so their output_ids are not used, the first at %s",
            len(with_unused_ids),
            with_unused_ids[0],
        )


def _is_read_as_ids(record: Any, given_answers: bool) -> bool:
    """A record that has text too is a prompt like any other, unless its own answer is asked for."""
    if not isinstance(record, Mapping) or record.get("input_ids") is None:
        return False
    has_answer = any(record.get(key) is not None for key in _ANSWER_KEYS)
    return prompts.key_of_turns(record) is None or (given_answers and has_answer)


def _of_text(prompt: prompts.Prompt, tokenizer: Any, vocab: int) -> Conversation:
    ids = prompt_ids(tokenizer, prompt)
    # No end token follows: the target emits that in the same pass, whether or not it was drafted.
    with naming(prompt):
        answer = encode(tokenizer, prompt.answer, special_tokens=False) if prompt.answer else []
    tokens = np.array(ids + answer, np.int32)
    if not ids or tokens.max() >= vocab:
        raise ConfigError(f"{prompt.place}: the prompt has no tokens, or one that the model lacks")
    return Conversation(tokens, len(ids))


def _of_ids(record: Mapping[str, Any], place: str, vocab: int) -> Conversation:
    def integers(key: str, low: int, high: int, like: np.ndarray | None = None) -> Int[np.ndarray, "T"]:
        values = _integers(record[key], f"{place}: {key}", low, high)
        if like is not None and len(values) != len(like):
            raise ConfigError(f"{place}: {key} has {len(values)} values, but input_ids has {len(like)}")
        return values

    tokens = integers("input_ids", 0, vocab - 1)
    is_real = np.ones(len(tokens), bool)
    if record.get("attention_mask") is not None:
        is_real = integers("attention_mask", 0, 1, tokens) == 1
    if not is_real.any():
        raise ConfigError(f"{place}: the prompt has no tokens")
    keys = [key for key in _ANSWER_KEYS if record.get(key) is not None]
    if not keys:
        return Conversation(tokens[is_real], int(is_real.sum()))
    key, *others = keys
    if key == "output_ids" and others:
        raise ConfigError(f"{place}: output_ids and {others[0]} both say what the answer is: keep one")
    if key == "output_ids":
        return Conversation(np.concatenate([tokens[is_real], integers(key, 0, vocab - 1)]), int(is_real.sum()))

    if key == "loss_mask":
        in_answer = integers(key, 0, 1, tokens)[is_real] == 1
    else:
        in_answer = integers(key, _IGNORED_LABEL, vocab - 1, tokens)[is_real] >= 0
    in_answer[0] = False  # a root needs a token before it
    if not in_answer.any():
        raise ConfigError(f"{place}: {key} marks no token as an answer's")
    first, last = np.flatnonzero(in_answer)[[0, -1]]
    mask = None if in_answer[first : last + 1].all() else in_answer[: last + 1]
    return Conversation(tokens[is_real][: last + 1], int(first), mask)


def _integers(value: Any, what: str, low: int, high: int) -> Int[np.ndarray, "T"]:
    try:
        array = np.asarray(value)
    except ValueError:  # lists of several lengths
        array = np.asarray(None)
    is_mask = high == 1
    if array.ndim != 1 or not len(array) or array.dtype.kind not in ("biuf" if is_mask else "iu"):
        raise ConfigError(f"{what} must be a list of integers, and not an empty one")
    wrong = array[~((low <= array) & (array <= high) & (array % 1 == 0))]
    if len(wrong):
        raise ConfigError(f"{what} holds {wrong[0]}, but must hold integers from {low} to {high}")
    return array.astype(np.int32)


def _key(conversation: Conversation) -> Any:
    if not conversation.is_answered:
        return conversation.tokens.tobytes()
    return conversation.tokens.tobytes(), np.packbits(conversation.in_answer).tobytes()


def _split(conversations: Iterable[tuple[str, Conversation]], settings: TrainSettings) -> Split:
    """All answers to a prompt lie on one side, so that no held-out prompt is trained on."""
    by_prompt: dict[bytes, dict[str, Conversation]] = {}
    too_long = []
    usable = 0
    cut = 0
    for place, conversation in conversations:
        length = conversation.prompt_length
        if length + 2 > settings.max_length:
            if not settings.skip_long_prompts:
                raise ConfigError(
                    f"{place}: the prompt's {length} tokens leave no room for an answer in {settings.max_length}: "
                    "raise max_length, or set skip_long_prompts"
                )
            too_long.append(place)
            continue
        usable += 1
        cut += len(conversation.tokens) > settings.max_length
        conversation = conversation.cut_to(settings.max_length)
        by_prompt.setdefault(conversation.tokens[:length].tobytes(), {})[digest([_key(conversation)])] = conversation
    if too_long:
        log.warning("Left out %d prompts that are too long, the first at %s", len(too_long), too_long[0])
    if cut:
        log.warning("Cut %d answers short at max_length, %d tokens", cut, settings.max_length)
    repeats = usable - sum(map(len, by_prompt.values()))
    if repeats:
        log.info("Left out %d repeated records", repeats)
    if len(by_prompt) <= settings.held_out:
        raise ConfigError(
            f"{settings.data} has {len(by_prompt)} usable prompts, and held_out is {settings.held_out}: "
            "none is left to train on"
        )
    groups = list(by_prompt.values())
    shuffled = [groups[i].values() for i in permutation(len(groups), settings.seed)]
    return Split(
        training=[conversation for group in shuffled[settings.held_out :] for conversation in group],
        held_out=[conversation for group in shuffled[: settings.held_out] for conversation in group],
    )


def permutation(size: int, seed: int) -> list[int]:
    """A shuffle that stored runs depend on. NumPy guarantees PCG64's bits across versions, but not its own shuffles."""
    order = list(range(size))
    words = _random_words(seed)
    for i in range(size - 1, 0, -1):
        candidates = (word % (1 << i.bit_length()) for word in words)
        j = next(candidate for candidate in candidates if candidate <= i)
        order[i], order[j] = order[j], order[i]
    return order


def _random_words(seed: int) -> Iterator[int]:
    """Of each, only the low 32 bits are used."""
    generator = np.random.PCG64(seed)
    while True:
        raw = int(generator.random_raw())
        yield raw
        yield raw >> 32
