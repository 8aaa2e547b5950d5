"""Logits processing on a mesh gives one device's results, and gathers no logits."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from kernels_pallas.accept import reference, sharded
from specjax import Tree
from specjax.drafters.base import Context
from specjax.layers.batch import ForwardBatch
from specjax.noise import Sampling
from specjax.sampling.accept import sample_processed_nodes
from specjax.sampling.metadata import SamplingMetadata
from specjax.weights.sharding import make_mesh
from tests.kernels.test_accept import kept_by_sorting

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")

REQUESTS, NODES = 4, 3


def processing(vocab):
    """Request 0 has penalties, 1 a grammar, 2 a grammar that leaves only a barred stop, and 3 no token at all."""
    rng = np.random.default_rng(0)
    history = rng.integers(vocab, size=(REQUESTS, 40), dtype=np.int32)
    lengths = np.full(REQUESTS, 30, np.int32)
    stop = vocab - 1
    allowed = np.zeros((REQUESTS, NODES, -vocab % 32 + vocab), bool)
    allowed[1, :, :vocab] = rng.random((NODES, vocab)) < 0.3
    allowed[2, :, stop] = True
    some = np.float32([1, 0, 0, 0])
    metadata = SamplingMetadata(
        prompt_lengths=np.full(REQUESTS, 12),
        frequency_penalty=some,
        presence_penalty=0.5 * some,
        repetition_penalty=1 + some,
        bias_ids=np.tile([3, vocab // 2, -1], (REQUESTS, 1)),
        biases=np.tile(np.float32([2, 3, 0]), (REQUESTS, 1)),
        barred_ids=np.tile([stop, 5, -1], (REQUESTS, 1)),
        barred_until=np.full(REQUESTS, 99),
        has_grammar=some == 0,
        uses_processor=np.zeros((REQUESTS, 0), bool),
        processor_arguments=np.zeros((REQUESTS, 0, 1), np.float32),
        wants_logprobs=np.ones(REQUESTS, bool),
        original_logprobs=np.zeros(REQUESTS, bool),
        logprob_ids=np.concatenate([history[:, 10:16], np.tile([3, 5, stop], (REQUESTS, 1))], 1),
        grammar_masks=np.packbits(allowed, -1, bitorder="little").view(np.int32).reshape(REQUESTS * NODES, -1),
    )
    zeros = np.zeros(REQUESTS, np.int32)
    sampling = Sampling(1 + some, zeros, np.ones(REQUESTS, "f"), 0 * some, np.ones((REQUESTS, 2), np.uint32))
    context = Context(
        history=history,
        root=history[:, 30],
        lengths=lengths,
        live=np.ones(REQUESTS, bool),
        slots=zeros,
        page_table=zeros[:, None],
        sampling=sampling,
        rejection=False,
        backend="reference",
    )
    tree = Tree.chain(context.root, history[:, 14:16], np.zeros((REQUESTS, 2), "f"))
    batch = ForwardBatch.causal(page_table=context.page_table, starts=lengths, width=NODES)

    def run(logits, metadata, context, tree, batch):
        return sample_processed_nodes(logits, tree, metadata, context=context, forward_batch=batch, draft_ids=None)

    logits = np.float32(rng.normal(size=(REQUESTS * NODES, vocab)))
    return jax.jit(run), jnp.asarray(logits), (metadata, context, tree, batch)


def test_a_vocabulary_that_does_not_divide_gives_one_devices_tokens_and_logprobs():
    run, logits, others = processing(259)
    tokens, logprobs = jax.device_get(run(logits, *others))
    assert tokens[2:].tolist() == [[258] * NODES, [-1] * NODES]
    with jax.set_mesh(make_mesh(tp=4)):
        split_tokens, split_logprobs = jax.device_get(run(np.asarray(logits), *jax.device_get(others)))
    np.testing.assert_array_equal(split_tokens, tokens)
    for split, whole in zip(jax.tree.leaves(split_logprobs), jax.tree.leaves(logprobs), strict=True):
        np.testing.assert_allclose(split[: 2 * NODES], whole[: 2 * NODES], atol=1e-5)


def test_no_collective_carries_a_shard_of_the_logits():
    run, logits, others = processing(4096)
    logits, others = jax.device_get((logits, others))
    with jax.set_mesh(make_mesh(tp=4)):
        text = run.lower(jax.device_put(logits, PartitionSpec(None, "tp")), *others).compile().as_text()
    results = re.findall(r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\(", text)
    shapes = [shape for result in results for shape in re.findall(r"\[([\d,]+)\]", result)]
    assert 0 < max(math.prod(map(int, shape.split(","))) for shape in shapes) < logits.size // 4


def test_a_tpus_filters_take_one_gather_unless_a_row_keeps_more_than_the_candidates(monkeypatch):
    """XLA's functions stand in for the kernels. The search is made to answer NaN, to show which rows take it."""
    logits = np.float32(np.random.default_rng(0).normal(size=(12, 2001)) * 4)
    logits[6, :300] = 20  # more equals than one shard sends
    logits[7, 30:] = -np.inf
    logits[8] /= 40
    rows = [(1, 20, 0.8, 0), (1, 0, 0.9, 0), (0.5, 50, 1, 0), (1, 0, 1, 1e-9), (0, 900, 0.5, 0), (1, 0, 1, 0)]
    rows += [(1, 5, 0.9, 0), (1, 90, 0.99, 0), (1, 0, 0.9, 0), (1, 700, 1, 0), (2, 0, 0.999, 0.2), (9, 0, 0.95, 0)]
    temperature, top_k, top_p, min_p = np.float32(rows).T
    kernel = reference.cutoffs

    def bounds():
        run = functools.partial(sharded.cutoffs_by_candidates, jax.lax.top_k, kernel)
        with jax.set_mesh(make_mesh(tp=4)):
            return np.asarray(jax.jit(run)(logits, temperature, np.int32(top_k), top_p, min_p))

    for row, low, setting in zip(logits, bounds(), rows, strict=True):
        is_finite = np.isfinite(row)
        np.testing.assert_array_equal(
            (row >= low) & is_finite, kept_by_sorting(row, *setting) & is_finite, str(setting)
        )
    monkeypatch.setattr(reference, "cutoffs", lambda logits, *_: jnp.full(len(logits), jnp.nan))
    assert np.isnan(bounds()).nonzero()[0].tolist() == [6, 8, 9, 11]
