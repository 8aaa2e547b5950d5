"""A tokenizer's vocabulary as llguidance sees it.

llguidance takes every added token of the form `<...>` for a special one, which no text can match. But most of them,
such as `</think>`, are plain text to the tokenizer and to the user. So each of those gets a twin: a token past the end
of the vocabulary that is plain text with the same bytes. A grammar can then name the token, or spell it.
"""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from specjax.rounding import cdiv

Bits = Int[np.ndarray, "words"]  # a bit for each token, 32 to a word

_RECENT_MASKS = 256
_SAMPLE_STRIDE = 97
_SETS_OF_TWINS = 256  # that are remembered. Most masks allow all twins or none
_PIECE = 4096  # bytes of forced text tokenised at once, which holds the interpreter. Only its first tokens matter


def has_bit(bits: Bits, token: int) -> bool:
    return 0 <= token < 32 * len(bits) and bool(bits.item(token >> 5) >> (token & 31) & 1)


def only_bit(bits: Bits) -> int | None:
    """The one token that is set, or None if there are more or none."""
    if np.count_nonzero(bits) != 1:
        return None
    index = int(np.flatnonzero(bits)[0])
    word = int(bits[index]) & 0xFFFFFFFF
    return 32 * index + word.bit_length() - 1 if word.bit_count() == 1 else None


class Mask(NamedTuple):
    """Requests share it, so it must not be changed."""

    raw: bytearray
    with_twins: Bits  # the same bytes
    allowed: Bits  # as the model needs it


class GrammarTokens:
    def __init__(self, tokenizer: Any, vocab_size: int, end_ids: Sequence[int]) -> None:
        import llguidance

        self.end_ids = frozenset(end_ids)
        self._words = cdiv(max(vocab_size, len(tokenizer)), 32)
        size = 32 * self._words
        backend = tokenizer.backend_tokenizer
        self._plain = llguidance.LLTokenizer(backend.to_str(), n_vocab=size, eos_token=list(end_ids), slices=[])
        special = [token for token in range(size) if self._plain.is_special_token(token)]
        added = backend.get_added_tokens_decoder()
        texts = [token for token in special if token in added and not added[token].special and token not in end_ids]
        self._twins = {token: size + index for index, token in enumerate(texts)}
        self._spelled = functools.lru_cache(_SETS_OF_TWINS)(self._find_spelled)
        self._special_texts = {added[token].content for token in added if added[token].special}

        # What `llguidance.TokenizerWrapper` reads, with `__call__`.
        self.tokens = [self._plain.decode_bytes([token]) for token in (*range(size), *texts)]
        self.special_token_ids = special
        self.eos_token_id = end_ids[0]
        self.bos_token_id = None
        self.guide = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=list(end_ids))
        self._guide_words = cdiv(len(self.tokens), 32)  # in one of its masks
        self._recent: dict[bytes, Mask] = {}  # by a sample of their bytes, as hashing them all would take too long

        self.nothing: Bits = np.zeros(self._words, np.int32)
        self.everything: Bits = np.full(self._words, -1, np.int32)
        self.all_but_the_end: Bits = ~self.only(*end_ids)

    def __call__(self, text: bytes) -> list[int]:
        """The tokens for text that a grammar forces. None may be special, as the grammar asked for text."""
        tokens = []
        pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        for token in itertools.chain.from_iterable(map(self._plain.tokenize_bytes, pieces)):
            if token in self._twins:
                tokens.append(self._twins[token])
            elif self._plain.is_special_token(token):
                tokens += self._plain.greedy_tokenize(self.tokens[token].decode())
            else:
                tokens.append(token)
        return tokens

    def encode(self, text: str) -> list[int]:
        """With added tokens as themselves."""
        return self._plain.tokenize_str(text, parse_special=True)

    def is_special(self, text: str) -> bool:
        """Whether this is the name of a token that the tokenizer itself does not take for text."""
        return text in self._special_texts

    def only(self, *tokens: int) -> Bits:
        flags = np.zeros(32 * self._words, np.uint8)
        flags[list(tokens)] = 1
        return np.packbits(flags, bitorder="little").view(np.int32)

    def mask_of(self, matcher: Any) -> Mask | None:
        """None if the matcher has failed. Most masks recur, as within a string, and are then the same object."""
        found = bytearray(4 * self._guide_words)
        # `compute_bitmask` takes ten times as long, to make bytes. This call checks the size.
        matcher.unsafe_compute_mask_ptr(ctypes.addressof(ctypes.c_char.from_buffer(found)), len(found))
        if matcher.is_error():
            return None
        sample = bytes(found[::_SAMPLE_STRIDE])
        known = self._recent.get(sample)
        if known is None or known.raw != found:
            if len(self._recent) >= _RECENT_MASKS:
                self._recent.clear()
            own = np.frombuffer(found, np.int32)
            known = self._recent[sample] = Mask(raw=found, with_twins=own, allowed=self._without_twins(own))
        return known

    def _without_twins(self, bits: Bits) -> Bits:
        """A token is allowed if it or its twin is."""
        own = bits[: self._words]
        twins = int.from_bytes(bits[self._words :].tobytes(), "little")
        if not twins:
            return own
        own = own.copy()
        words, flags = self._spelled(twins)
        own[words] |= flags
        return own

    def _find_spelled(self, twins: int) -> tuple[Int[np.ndarray, "some"], Int[np.ndarray, "some"]]:
        """The words of a mask that hold the tokens of these twins, and the bits within each."""
        bits = self.only(*(token for index, token in enumerate(self._twins) if twins >> index & 1))
        words = np.flatnonzero(bits)
        return words, bits[words]

    def as_allowed(self, token: int, mask: Mask) -> int:
        """The token itself if llguidance allows it, and otherwise any twin."""
        return token if has_bit(mask.with_twins, token) else self._twins.get(token, token)
