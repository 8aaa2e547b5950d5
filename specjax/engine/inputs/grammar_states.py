"""One request's place in its grammar, which says what tokens may follow each node of a tree.

`Matcher` follows one llguidance grammar. The other classes wrap a grammar to change when and where it applies.
"""

import abc
import copy
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from specjax.engine.inputs.grammar_tokens import Bits, GrammarTokens, Mask, has_bit, only_bit


class Grammar(abc.ABC):
    """`advance` takes an accepted token for good. `push` tries a draft, and `pop` takes it back.

    A grammar fails with a message, never with an exception.
    """

    def __init__(self, tokens: GrammarTokens) -> None:
        self._tokens = tokens

    @property
    @abc.abstractmethod
    def error(self) -> str | None:
        """Set by the `advance` after which no mask can be computed, and never by a draft."""

    @abc.abstractmethod
    def copy(self) -> "Grammar": ...

    @abc.abstractmethod
    def allowed(self) -> Bits:
        """The tokens that may follow the accepted tokens and the pushed drafts."""

    @abc.abstractmethod
    def advance(self, token: int) -> None: ...

    @abc.abstractmethod
    def push(self, token: int) -> None: ...

    @abc.abstractmethod
    def pop(self) -> None: ...

    def masks(self, tokens: Sequence[int], parents: Sequence[int]) -> list[Bits]:
        """For each node, what may follow it. Nothing may follow an illegal draft, or one that ends the output."""
        masks = [self._tokens.nothing] * len(tokens)
        children: list[list[int]] = [[] for _ in tokens]
        for node in range(1, len(tokens)):
            children[parents[node]].append(node)

        def visit(node: int) -> None:
            masks[node] = self.allowed()
            for child in children[node]:
                token = tokens[child]
                if has_bit(masks[node], token) and token not in self._tokens.end_ids:
                    self.push(token)
                    visit(child)
                    self.pop()

        visit(0)
        return masks

    def forced(self, most: int) -> list[int]:
        """Up to `most` tokens, each of which is the only one allowed after those before it. No end token is one."""
        tokens: list[int] = []
        while len(tokens) < most:
            token = only_bit(self.allowed())
            if token is None or token in self._tokens.end_ids:
                break
            tokens.append(token)
            self.push(token)
        for _ in tokens:
            self.pop()
        return tokens

    def forced_after_drafts(
        self, tokens: Sequence[int], parents: Sequence[int], allowed: Sequence[Bits], most: int
    ) -> list[int]:
        """The best legal path of a tree with these `masks`, and what is forced after it. Empty if nothing is."""
        path: list[int] = []
        last = 0
        for node in range(1, len(tokens)):
            token = tokens[node]
            if parents[node] == last and has_bit(allowed[last], token) and token not in self._tokens.end_ids:
                path.append(token)
                last = node
        if len(path) >= most or only_bit(allowed[last]) is None:
            return []
        for token in path:
            self.push(token)
        forced = self.forced(most - len(path))
        for _ in path:
            self.pop()
        return path + forced if forced else []


class Anything(Grammar):
    """Allows every token."""

    error = None

    def copy(self) -> "Anything":
        return self

    def allowed(self) -> Bits:
        return self._tokens.everything

    def advance(self, token: int) -> None:
        pass

    def push(self, token: int) -> None:
        pass

    def pop(self) -> None:
        pass


class Matcher(Grammar):
    """Follows a grammar of llguidance's.

    llguidance limits the new work for one mask, and caches that work. So whether it hits a limit depends on every mask
    that it computed before. To give one result under any drafter, `_matcher` sees only accepted tokens and alone can
    fail the request. Drafts are tried on the `scout`, which must be compiled apart, since llguidance's copies share
    their cache. Where either hits a limit, a new one from `build` decides, which is taken along just that path.
    """

    def __init__(self, matcher: Any, tokens: GrammarTokens, *, scout: Any, build: Callable[[], Any]) -> None:
        super().__init__(tokens)
        self._matcher = matcher
        self._scout = scout  # None once it has hit a limit
        self._build = build
        # Its copies have this too. llguidance would wait for their shared cache while it holds Python's interpreter.
        self._turn = threading.Lock()
        self._accepted: list[int] = []  # this and the next hold tokens as llguidance knows them
        self._drafts: list[int] = []
        self._masks = [tokens.mask_of(matcher)]  # the root's and each draft's; None from where a limit was hit

    @property
    def error(self) -> str | None:
        return brief(self._matcher.get_error()) if self._matcher.is_error() else None

    def copy(self) -> "Matcher":
        twin = copy.copy(self)
        with self._turn:
            twin._matcher = self._matcher.deep_copy()
            twin._scout = self._scout.deep_copy() if self._scout else None
        twin._accepted = list(self._accepted)
        twin._drafts = []
        twin._masks = self._masks[:1]
        return twin

    def allowed(self) -> Bits:
        mask = self._masks[-1]
        # A request that gets this far has failed, so its next token must only not look like a good end.
        return self._tokens.all_but_the_end if mask is None else mask.allowed

    def advance(self, token: int) -> None:
        (mask,) = self._masks
        if mask is None:
            return
        token = self._tokens.as_allowed(token, mask)
        self._accepted.append(token)
        with self._turn:
            mask = self._mask_after(self._matcher, token)
            if self._scout and not self._scout.consume_token(token):
                self._scout = None
        if mask is None:  # perhaps only because a copy hit a limit
            self._matcher, mask = self._replay()
        self._masks = [mask]

    def push(self, token: int) -> None:
        mask = self._masks[-1]
        if mask is None:
            self._drafts.append(token)
            self._masks.append(None)
            return
        self._drafts.append(self._tokens.as_allowed(token, mask))
        with self._turn:
            mask = self._mask_after(self._scout, self._drafts[-1]) if self._scout else None
        if mask is None:
            scout, mask = self._replay()
            self._scout = None if mask is None else scout
        self._masks.append(mask)

    def pop(self) -> None:
        self._drafts.pop()
        self._masks.pop()
        with self._turn:
            if self._scout and not self._scout.rollback(1):
                self._scout = None

    def _mask_after(self, matcher: Any, token: int) -> Mask | None:
        matcher.consume_token(token)
        return self._tokens.mask_of(matcher)

    def _replay(self) -> tuple[Any, Mask | None]:
        """A new matcher, taken along the accepted tokens and the drafts as plain decoding would, and its last mask."""
        matcher = self._build()
        mask = self._tokens.mask_of(matcher)
        for token in (*self._accepted, *self._drafts):
            mask = self._mask_after(matcher, token)
        return matcher, mask


def brief(message: str) -> str:
    """An error of llguidance's, without its listing of the parser's state."""
    return message.partition("\n<")[0][:500]


class AnyOf(Grammar):
    """The output must fit one of several grammars. Each drops out at the first token that it does not allow."""

    def __init__(self, grammars: Sequence[Grammar], tokens: GrammarTokens) -> None:
        super().__init__(tokens)
        self._alive = [list(grammars)]  # at the root, and after each draft

    @property
    def error(self) -> str | None:
        return next((grammar.error for grammar in self._alive[0] if grammar.error), None)

    def copy(self) -> "AnyOf":
        return AnyOf([grammar.copy() for grammar in self._alive[0]], self._tokens)

    def allowed(self) -> Bits:
        return functools.reduce(np.bitwise_or, (grammar.allowed() for grammar in self._alive[-1]))

    def advance(self, token: int) -> None:
        self._alive = [self._allowing(token) or self._alive[0]]  # if none allows it, they say so as their error
        for grammar in self._alive[0]:
            grammar.advance(token)

    def push(self, token: int) -> None:
        self._alive.append(self._allowing(token))
        for grammar in self._alive[-1]:
            grammar.push(token)

    def pop(self) -> None:
        for grammar in self._alive.pop():
            grammar.pop()

    def _allowing(self, token: int) -> list[Grammar]:
        return [grammar for grammar in self._alive[-1] if has_bit(grammar.allowed(), token)]


class _Wait(NamedTuple):
    tail: bytes | None  # the output's last bytes; None once the grammar has started
    passed_on: bool  # whether the last token went to the grammar


class After(Grammar):
    """Starts a grammar after a marker, or with one of the `first_tokens` if that comes sooner.

    Until then the output is free, but it may end only if the grammar allows an empty one.
    """

    def __init__(self, grammar: Grammar, tokens: GrammarTokens, marker: str, first_tokens: Sequence[int] = ()) -> None:
        super().__init__(tokens)
        self._grammar = grammar
        self._marker = marker.encode()
        at_the_start = grammar.allowed()
        self._first_tokens = {token for token in first_tokens if has_bit(at_the_start, token)}
        self._free = tokens.all_but_the_end | at_the_start
        self._waits = [_Wait(tail=b"", passed_on=False)]  # at the root, and after each draft

    @property
    def error(self) -> str | None:
        return self._grammar.error

    def copy(self) -> "After":
        twin = copy.copy(self)
        twin._grammar = self._grammar.copy()
        twin._waits = self._waits[:1]
        return twin

    def allowed(self) -> Bits:
        return self._grammar.allowed() if self._waits[-1].tail is None else self._free

    def advance(self, token: int) -> None:
        self._waits = [self._after(token)]
        if self._waits[0].passed_on:
            self._grammar.advance(token)

    def push(self, token: int) -> None:
        self._waits.append(self._after(token))
        if self._waits[-1].passed_on:
            self._grammar.push(token)

    def pop(self) -> None:
        if self._waits.pop().passed_on:
            self._grammar.pop()

    def _after(self, token: int) -> _Wait:
        tail = self._waits[-1].tail
        if tail is None or token in self._first_tokens:
            return _Wait(tail=None, passed_on=True)
        text = tail + self._tokens.tokens[token]
        return _Wait(tail=None if self._marker in text else text[-len(self._marker) :], passed_on=False)


@dataclass(frozen=True, kw_only=True)
class Budget:
    """How long the reasoning may be."""

    max_tokens: int
    begin: bytes  # the output is reasoning if it starts with this, after any space; it always does if this is empty
    ends: tuple[bytes, ...]  # each of these ends the reasoning
    closing: tuple[int, ...]  # the tokens that are forced when the budget is spent


@dataclass(frozen=True, kw_only=True)
class _Spending:
    text: bytes = b""  # before the reasoning has begun, all of the output; after that, its last bytes
    spent: int | None = None  # tokens of reasoning; None before it has begun
    closed: int = 0  # how many tokens of the closing have been written


class Budgeted(Grammar):
    """Forces the end of the reasoning once its budget is spent, as soon as the wrapped grammar allows that."""

    def __init__(self, grammar: Grammar, tokens: GrammarTokens, budget: Budget) -> None:
        super().__init__(tokens)
        self._grammar = grammar
        self._budget = budget
        # At the root, and after each draft. None: the reasoning is over, or there is none.
        self._states: list[_Spending | None] = [_Spending(spent=None if budget.begin else 0)]

    @property
    def error(self) -> str | None:
        return self._grammar.error

    def copy(self) -> "Budgeted":
        twin = copy.copy(self)
        twin._grammar = self._grammar.copy()
        twin._states = self._states[:1]
        return twin

    def allowed(self) -> Bits:
        allowed = self._grammar.allowed()
        due = self._due(self._states[-1])
        return self._tokens.only(due) if due is not None and has_bit(allowed, due) else allowed

    def advance(self, token: int) -> None:
        self._states = [self._after(token)]
        self._grammar.advance(token)

    def push(self, token: int) -> None:
        self._states.append(self._after(token))
        self._grammar.push(token)

    def pop(self) -> None:
        self._states.pop()
        self._grammar.pop()

    def _due(self, state: _Spending | None) -> int | None:
        """The next token of the closing, if the budget is spent."""
        if state is None or state.spent is None or state.spent < self._budget.max_tokens:
            return None
        return self._budget.closing[state.closed]

    def _after(self, token: int) -> _Spending | None:
        state = self._states[-1]
        budget = self._budget
        if state is None:
            return None
        if token == self._due(state):
            is_last = state.closed + 1 == len(budget.closing)
            return None if is_last else replace(state, closed=state.closed + 1)
        text = state.text + self._tokens.tokens[token]
        if any(end in text for end in budget.ends):
            return None
        if state.spent is not None:
            return _Spending(text=text[-max(map(len, budget.ends)) :], spent=state.spent + 1)
        text = text.lstrip()
        if text.startswith(budget.begin):
            return _Spending(spent=0)
        return _Spending(text=text) if budget.begin.startswith(text) else None
