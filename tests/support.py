"""Paths, expected results and small drivers that the tests share."""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import specjax

CONFORMANCE = Path(__file__).parent / "data" / "conformance"
LLAMA, QWEN = (str(CONFORMANCE / "targets" / name) for name in ("tiny-llama", "tiny-qwen3"))
EOS = 2


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def exhaustive(*values, **options):
    """A case of a slow test that CI leaves out."""
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)


def draft_path(name):
    return str(CONFORMANCE / "drafts" / name)


@functools.cache
def expected(folder, file="expected.json"):
    return json.loads((Path(folder) / file).read_text())


def prompts_of(folder):
    return [case["prompt_ids"] for case in expected(folder)["cases"]]


def outputs_of(folder):
    return [case["output_ids"] for case in expected(folder)["cases"]]


def target_of(draft):
    return str(CONFORMANCE / "targets" / expected(draft_path(draft))["target"])


@functools.cache
def load_draft(name):
    return specjax.load(target_of(name), speculative_draft_model_path=draft_path(name), dtype="float32")


def prefilled(pair, prompts, **options):
    state, batch, chunks = specjax.start(pair, prompts, **options)
    for chunk in chunks:
        state, _ = specjax.prefill(pair, state, chunk)
    return state, batch


def outputs_in(state, prompts):
    history, lengths = np.asarray(state.history), np.asarray(state.lengths)
    return [history[i, len(prompt) : lengths[i] + 1].tolist() for i, prompt in enumerate(prompts)]


def run_rounds(pair, prompts, shape, budget=None, rejection=False, **options):
    """Decodes with the public steps. Returns the outputs, each request's (tree, round) pairs, and the state."""
    state, batch = prefilled(pair, prompts, **options)
    rounds = [[] for _ in prompts]
    while np.asarray(state.live).any():
        state, tree = specjax.draft(pair, state, batch, shape, rejection=rejection)
        state, done = specjax.verify(pair, state, batch, tree, budget=budget, rejection=rejection)
        both = jax.device_get((tree, done))
        for i in np.flatnonzero(both[1].counts):
            rounds[i].append(jax.tree.map(lambda x, i=i: x[i], both))
    return outputs_in(state, prompts), rounds, state


def paths_of(tokens, parents):
    """A tree as a set of token paths. `tokens` and `parents` leave the root out, and call it node 0."""
    paths = [()]
    for token, parent in zip(tokens, parents, strict=True):
        paths.append((*paths[parent], int(token)))
    return set(paths[1:])


def each_family(*in_ci, among):
    """Runs a test for each `name`. Those not `in_ci` are exhaustive."""
    return pytest.mark.parametrize("name", [name if name in in_ci else exhaustive(name) for name in among])
