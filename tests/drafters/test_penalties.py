"""Drafters rank their tokens under a request's penalties."""

import jax.numpy as jnp
import numpy as np
import pytest

from specjax import Engine
from specjax.drafters.penalties import Penalties, Tallied
from specjax.engine.runner import plan
from tests.support.conformance import LLAMA, prompts_of


@pytest.mark.parametrize("ids", [None, [5, 2, 0, 3], [[[2, 2, 1, 5]], [[0, 3, 4, 2]]]])
def test_each_logit_takes_the_penalty_of_its_own_token(ids):
    history = jnp.int32([[1, 2, 2, 2, 5, 3], [3, 3, 0, 0, 0, 0]])
    penalties = Penalties(np.int32([2, 1]), np.float32([0.5, 0]), np.float32([1, 0]), np.float32([2, 1]))
    tallied = Tallied(penalties, penalties.tally(history, np.int32([5, 4]), width=6))
    of_ids = np.float32([[4, 2, 0, 4, 4, 0.5], [4] * 6])  # what becomes of a logit of 4
    tokens = np.broadcast_to(np.arange(4) if ids is None else ids, (2, 1, 4))
    found = tallied.apply(np.full((2, 1, 4), 4, np.float32), None if ids is None else np.int32(ids))
    np.testing.assert_array_equal(found, np.take_along_axis(of_ids[:, None], tokens, 2))


@pytest.mark.slow
def test_a_target_that_drafts_one_token_for_itself_is_never_wrong_under_penalties(monkeypatch):
    monkeypatch.setattr(plan, "_buckets", lambda largest, cpu: (largest,))
    settings = {"dtype": "float32", "context_length": 128, "max_running_requests": 4, "speculative_num_steps": 1}
    options = [{}, {"repetition_penalty": 5}, {"frequency_penalty": -2}, {"presence_penalty": -2, "temperature": 2}]
    params = [{"temperature": 0, "sampling_seed": 1, "max_new_tokens": 41, "ignore_eos": True} | own for own in options]
    with Engine(LLAMA, speculative_draft_model_path=LLAMA, **settings) as engine:
        replies = engine.generate([prompts_of(LLAMA)[4]] * 4, params)
    assert len({tuple(reply["output_ids"]) for reply in replies}) == 4
    assert [reply["meta_info"]["spec_num_correct_drafts"] for reply in replies] == [20] * 4
