"""An engine that returns hidden states, and has an acceptance rule of the user's own."""

import numpy as np
import pytest

import specjax
from specjax import ConfigError, Engine, RequestError, SamplingParams
from specjax.engine.runner import plan
from tests.support.checkpoints import FAMILIES, PROMPT, save_model
from tests.support.families import REFERENCE, TREE, with_tokenizer
from tests.support.marks import exhaustive
from tests.support.rules import block_verification, follow_the_argmax
from tests.support.serving import COMPLETIONS, GENERATE, events, post, serving

NAME = "llama3-tied"
WANTED = REFERENCE[f"{NAME}/ids"][:12].tolist()
GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
CHAIN = {"speculative_num_steps": 3, "speculative_use_rejection_sampling": True}


def but_never_beyond_a_child(tree, *others):
    """Shows that it is in force, by at most one draft a pass."""
    is_deep = tree.parents > 0
    return follow_the_argmax(tree._replace(tokens=tree.tokens - 999 * is_deep), *others)


def start(folder, **settings):
    folder = with_tokenizer(save_model(folder, **FAMILIES[NAME]))
    sizes = {"max_running_requests": 1, "chunked_prefill_size": 8, "page_size": 4, "context_length": 64}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "_buckets", lambda largest, cpu: (largest,))  # fewer programs to compile
        patch.setattr(plan.menu, "predicting", lambda *_: ())
        return Engine(folder, speculative_draft_model_path=folder, enable_return_hidden_states=True, **sizes | settings)


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with serving(start(tmp_path_factory.mktemp("open"), accept=but_never_beyond_a_child, **TREE)) as http:
        yield http


def final_states(folder):
    target = specjax.load(folder).target
    return np.asarray(specjax.forward(target, PROMPT + WANTED[:-1])[1])


def check_states(states, wanted):
    assert len(states) == len(WANTED) and len(states[0]) == len(PROMPT)
    np.testing.assert_allclose(np.vstack(states), wanted, atol=1e-4)


@pytest.mark.slow
def test_the_rule_is_in_force_with_processed_logits_and_without(http):
    assert http.get("/server_info").json()["possibly_lossy"] is True
    for more in ({}, {"return_logprob": True}):
        reply = http.engine.generate(PROMPT, GREEDY | more)
        assert reply["output_ids"] == WANTED
        histogram = reply["meta_info"]["spec_correct_drafts_histogram"]
        assert len(histogram) == 2 and histogram[1] >= 4
    assert http.engine.generate(PROMPT, GREEDY | {"logit_bias": {5: 100}})["output_ids"] == [5] * 12


@pytest.mark.slow
def test_hidden_states_are_the_forward_passs_on_every_route(http):
    wanted = final_states(http.engine.settings.model_path)
    for more in ({}, {"return_logprob": True, "logprob_start_len": 9}):  # the second would find its prompt cached
        meta = http.engine.generate(PROMPT, GREEDY | more | {"return_hidden_states": True})["meta_info"]
        check_states(meta["hidden_states"], wanted)
    assert len(meta["input_token_logprobs"]) == len(PROMPT) - 9

    body = {"input_ids": PROMPT, "sampling_params": GREEDY, "return_hidden_states": True}
    check_states(post(http, GENERATE, **body)["meta_info"]["hidden_states"], wanted)
    check_states(events(http, GENERATE, **body)[-1]["meta_info"]["hidden_states"], wanted)
    last = post(http, GENERATE, **body | {"return_hidden_states": "last"})["meta_info"]
    assert last["cached_tokens"] > 0
    body = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "ignore_eos": True, "return_hidden_states": True}
    for found in (
        last,
        post(http, COMPLETIONS, **body)["choices"][0],
        events(http, COMPLETIONS, **body)[-1]["choices"][0],
    ):
        np.testing.assert_allclose(found["hidden_states"], wanted[-1], atol=1e-4)
    lone = http.engine.generate([3], GREEDY | {"max_new_tokens": 1, "return_hidden_states": True})
    assert np.shape(lone["meta_info"]["hidden_states"]) == (1, 1, wanted.shape[1])


@pytest.mark.parametrize("mesh", [exhaustive({"tp_size": 2, "dp_size": 2})], ids=str)
def test_block_verification_and_hidden_states_on_a_mesh_under_preemption(mesh, tmp_path):
    settings = CHAIN | mesh | {"max_running_requests": 2, "max_total_tokens": 60}
    with start(tmp_path, accept=block_verification(), **settings) as engine:
        replies = engine.generate(
            [PROMPT] * 6, [GREEDY | {"return_hidden_states": index % 3 > 0} for index in range(6)]
        )
        assert engine.stats().preemptions and engine.stats().accept_length > 2
    assert [reply["output_ids"] for reply in replies] == [WANTED] * 6
    for index in (1, 2, 4, 5):
        check_states(replies[index]["meta_info"]["hidden_states"], final_states(tmp_path))


def test_what_cannot_work_is_refused_before_loading(tmp_path):
    for settings, message in (
        ({"accept": block_verification()}, "accept cannot be traced"),  # it needs the drafts' probabilities
        ({"accept": follow_the_argmax, "distributed": True}, "accept runs on one host only"),
        ({"disable_logit_features": True}, "cannot go with disable_logit_features"),
    ):
        with pytest.raises(ConfigError, match=message):
            start(tmp_path, **settings)
    for params, message in (({"return_hidden_states": 1}, "true, false or"), ({"max_new_tokens": 0}, "at least 1")):
        with pytest.raises(RequestError, match=message):
            SamplingParams(**{"return_hidden_states": True} | params)
