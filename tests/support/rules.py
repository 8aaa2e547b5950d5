"""Acceptance rules that use only the public API."""

import functools
import re

import jax
import jax.numpy as jnp

from tests.support.paths import ROOT


@functools.cache
def block_verification():
    """The very function that docs/python.md shows."""
    source = re.search(r"^def block_verification.*?\n\n\n", (ROOT / "docs" / "python.md").read_text(), re.S | re.M)
    names = {"jax": jax, "jnp": jnp}
    exec(source[0], names)
    return names["block_verification"]


def take_the_last_node(tree, target_probs, draft_probs, key):
    """Lossy."""
    return tree.size - 1, jax.random.categorical(key, jnp.log(target_probs[tree.size - 1]))


def follow_the_argmax(tree, target_probs, draft_probs, key):
    """For a greedy request it is our own rule."""
    best = target_probs.argmax(1)
    nodes = jnp.arange(len(best))
    agrees = (nodes == 0) | ((tree.tokens == best[tree.parents]) & (nodes < tree.size))
    for _ in nodes:
        agrees &= agrees[tree.parents]
    last = jnp.where(agrees, nodes, 0).max()
    return last, best[last]
