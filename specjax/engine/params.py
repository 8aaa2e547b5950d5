"""What a request may ask for."""

import dataclasses
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specjax.errors import RequestError

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
_GREEDY_BELOW = 1e-5  # a temperature at which float32 logits leave the noise nothing to decide

# Options of other engines that are not built, with the value that switches each off. Null does, too.
NOT_BUILT: dict[str, Any] = {
    "n": 1,
    "min_new_tokens": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "stop_regex": None,
    "json_schema": None,
    "regex": None,
    "ebnf": None,
    "structural_tag": None,
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_new_tokens: int | None = 128  # None: as many as fit
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = -1  # -1 and 0 are off
    min_p: float = 0.0
    sampling_seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False  # the model's own end tokens; `stop_token_ids` still count
    no_stop_trim: bool = False  # keep the stop string or token in the text
    skip_special_tokens: bool = True

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "SamplingParams":
        """Reads `sampling_params`. Null leaves a field at its default, except that it lifts `max_new_tokens`."""
        if not isinstance(values, Mapping):
            raise RequestError("sampling_params must be an object")
        names = {field.name for field in dataclasses.fields(cls)}
        for key, value in values.items():
            if key not in names and key not in NOT_BUILT:
                raise RequestError(f"unknown sampling parameter {key!r}")
            if key in NOT_BUILT and value not in (None, NOT_BUILT[key]):
                raise RequestError(f"{key} is not supported")
        return cls(**{k: v for k, v in values.items() if k in names and (v is not None or k == "max_new_tokens")})

    def __post_init__(self) -> None:
        def need(name: str, kind: type, low: float, high: float) -> None:
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
                what = "an integer" if kind is numbers.Integral else "a number"
                raise RequestError(f"{name} must be {what} from {low} to {high}, got {value!r}")

        if self.max_new_tokens is not None:
            need("max_new_tokens", numbers.Integral, 0, 2**31 - 1)
        if self.sampling_seed is not None:
            need("sampling_seed", numbers.Integral, -(2**63), 2**64 - 1)
        need("top_k", numbers.Integral, -1, 2**31 - 1)
        need("temperature", numbers.Real, 0, 10**6)
        need("min_p", numbers.Real, 0, 1)
        need("top_p", numbers.Real, 0, 1)
        for name in ("ignore_eos", "no_stop_trim", "skip_special_tokens"):
            if not isinstance(getattr(self, name), bool):
                raise RequestError(f"{name} must be true or false, got {getattr(self, name)!r}")

        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if not isinstance(stops, list | tuple) or not all(isinstance(stop, str) and stop for stop in stops):
            raise RequestError("stop must be a non-empty string or a list of them")
        if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
            raise RequestError(f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters")
        object.__setattr__(self, "stop", tuple(stops))
        object.__setattr__(self, "stop_token_ids", tuple(token_ids(self.stop_token_ids, "stop_token_ids")))

    @property
    def greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW or self.top_k == 1 or self.top_p == 0


def token_ids(values: Any, name: str, vocab_size: int = 2**31) -> list[int]:
    """A checked list of ids, from a list, a tuple or an array."""
    ids = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(ids, list | tuple):
        raise RequestError(f"{name} must be a list of token ids")
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, numbers.Integral) or not 0 <= int(token) < vocab_size:
            raise RequestError(f"{name} holds {token!r}, which is no token id from 0 to {vocab_size - 1}")
    return [int(token) for token in ids]
