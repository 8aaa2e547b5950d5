"""Masks a round's trees by their requests' grammars, while the target runs over them."""

import functools
from collections.abc import Mapping

from specjax.engine.grammar_threads import GrammarThreads, Masked, Masks
from specjax.engine.runner.runner import Begun
from specjax.engine.scheduler.sequence import Given, MaskedTree, Sequence


def mask_trees(begun: Begun, sequences: Mapping[int, Sequence], grammars: GrammarThreads) -> dict[int, Masks]:
    """For each of these rows, the masks of its tree's first nodes. A row whose grammar is late has none.

    All earlier rounds must have been taken in. Masks that come late serve the next round, as far as its tree is the
    same. That always includes the root, so a grammar that is late every time still gets on.
    """
    grammars.collect(is_idle=False)
    trees = _read_trees(begun, sequences)
    for row, seq in sequences.items():
        tokens, parents = trees[row]
        if len(tokens) > 1 and _can_be_masked(seq) and not seq.masks_at_its_root:
            keep = functools.partial(_keep, seq, seq.request.length, tokens, parents)
            grammars.mask(seq.request, tokens, parents, keep)
    grammars.collect(is_idle=False)
    return {row: _masks_for(seq, *trees[row]) for row, seq in sequences.items() if _can_be_masked(seq)}


def _read_trees(begun: Begun, sequences: Mapping[int, Sequence]) -> dict[int, tuple[list[int], list[int]]]:
    """Each row's tokens and parents, which are empty if nothing was drafted."""
    if begun.trees is None:
        return {row: ([], []) for row in sequences}
    tokens, parents, sizes = (part.tolist() for part in begun.trees.wait())
    return {row: (tokens[row][: sizes[row]], parents[row][: sizes[row]]) for row in sequences}


def _can_be_masked(seq: Sequence) -> bool:
    return not seq.request.awaits_grammar and not seq.request.finish_reason


def _keep(seq: Sequence, length: int, tokens: list[int], parents: list[int], masked: Masked) -> None:
    seq.masked_tree = MaskedTree(length=length, tokens=tokens, parents=parents, masks=masked.masks)
    # The next round is drafted before this one is back. If this one ends in that forced text, the rest is ready for it.
    seq.forced = Given(tokens=masked.forced, start=length, is_forced=True)


def _masks_for(seq: Sequence, tokens: list[int], parents: list[int]) -> Masks:
    assert seq.request.grammar
    known = seq.masks_at_its_root
    if not known:
        return [seq.request.grammar.allowed()]
    shared = 1
    most = min(len(tokens), len(known.tokens))
    while shared < most and (tokens[shared], parents[shared]) == (known.tokens[shared], known.parents[shared]):
        shared += 1
    return known.masks[:shared]
