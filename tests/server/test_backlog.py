"""The limits on a reply, which are products of a call's sizes."""

from types import SimpleNamespace

import pytest

from specjax import RequestError, SamplingParams, limits
from specjax.engine.hidden_states import HiddenStates
from specjax.engine.request import Request
from specjax.server.backlog import Backlog

SCORED = {"return_logprob": True, "top_logprobs_num": 20, "token_ids_logprob": list(range(107))}  # 128 entries a token


def backlog(choices=1, prompt=1, stream=False, is_cumulative=False, echoes_prompts=False, hidden=0, **params):
    request = Request(id="r", prompt=[5] * prompt, params=SamplingParams(**params), limit=2**20, seed=0)
    request.hidden = HiddenStates(prompt_length=prompt, width=hidden, only_last=False) if hidden else None
    forms = {"stream": stream, "is_cumulative": is_cumulative, "echoes_prompts": echoes_prompts}
    return Backlog(SimpleNamespace(requests=[request] * choices, observe=lambda index, part: None, **forms))


def part(tokens):
    meta = {"finish_reason": None, "output_token_logprobs": [None] * tokens}
    return {"text": "a", "output_ids": [5] * tokens, "meta_info": meta}


@pytest.mark.parametrize(
    ("limit", "choices", "options"),
    [
        (limits.MAX_PROMPT_ENTRIES, 32, {"prompt": 1024, "logprob_start_len": 0, **SCORED}),
        (limits.MAX_PROMPT_ENTRIES, 64, {"prompt": 1024, "logprob_start_len": 512, **SCORED}),
        (limits.MAX_STREAMED_ENTRIES, 8, {"prompt": 1024, "logprob_start_len": 0, "stream": True, **SCORED}),
        (limits.MAX_OUTPUT_ENTRIES, 128, {"max_new_tokens": 1024, "ignore_eos": True, **SCORED}),
        (limits.MAX_OUTPUT_ENTRIES, 128, {"max_new_tokens": 9999, "min_new_tokens": 1024, **SCORED}),
        (
            limits.MAX_STREAMED_ENTRIES,
            8,
            {"max_new_tokens": 1024, "ignore_eos": True, "stream": True, "is_cumulative": True, **SCORED},
        ),
        (limits.MAX_ECHOED_TOKENS, 128, {"prompt": 2**16, "echoes_prompts": True}),
    ],
)
def test_a_call_at_a_limit_is_taken_and_one_more_choice_is_refused(limit, choices, options):
    assert len(backlog(choices, **options).replies) == choices
    with pytest.raises(RequestError, match=f"limit.* {limit}"):
        backlog(choices + 1, **options)


@pytest.mark.parametrize(
    ("form", "limit", "message"),
    [
        ({}, limits.MAX_OUTPUT_ENTRIES, "stream them"),
        ({"stream": True}, limits.MAX_STREAMED_ENTRIES, "read too slowly"),
        ({"stream": True, "is_cumulative": True}, limits.MAX_STREAMED_ENTRIES, "each event repeats"),
    ],
)
def test_an_output_that_may_stop_is_refused_only_when_it_passes_the_limit(form, limit, message):
    waiting = backlog(2, max_new_tokens=2**20, **form, **SCORED)
    waiting.add(0, part(limit // 128))
    if form.get("is_cumulative"):
        waiting.take()
    with pytest.raises(RequestError, match=message):
        waiting.add(1, part(1))


def test_each_value_of_a_hidden_state_counts_as_an_entry():
    most = limits.MAX_PROMPT_ENTRIES // 4096
    assert backlog(prompt=most, hidden=4096).replies
    with pytest.raises(RequestError, match="a hidden state's values count"):
        backlog(prompt=most + 1, hidden=4096)
    with pytest.raises(RequestError, match="the outputs would exceed"):
        backlog(hidden=4096, max_new_tokens=limits.MAX_OUTPUT_ENTRIES // 4096 + 1, ignore_eos=True)


def test_a_stream_that_is_read_has_no_limit_and_keeps_no_logprobs():
    waiting = backlog(stream=True, max_new_tokens=2**20, ignore_eos=True, **SCORED)
    half = limits.MAX_STREAMED_ENTRIES // 256
    for _ in range(3):
        waiting.add(0, part(half))
        waiting.add(0, part(half))
        (merged,) = waiting.take().values()
        assert (merged["text"], len(merged["meta_info"]["output_token_logprobs"])) == ("aa", 2 * half)
    assert waiting.replies[0]["text"] == "a" * 6 and "output_token_logprobs" not in waiting.replies[0]["meta_info"]
