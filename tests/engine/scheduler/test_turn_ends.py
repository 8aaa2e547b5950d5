"""A recurrent model's unfinished pages, over the make-believe device, which checks each state that a token reads."""

import pytest

from tests.support.fake_device import NAN, continuation, finish, make_loop, make_request

PROMPT = [5, 6, 7] * 15  # a page of 32, and 13 more
MARGIN = 3


def loop_of(pages=8):
    return make_loop(page_size=32, tokens=32 * pages, turn_margin=MARGIN)


def served(loop, prompt, new=4, **options):
    request = make_request(prompt, new, **options)
    finish(loop, request)
    assert request.output == continuation(prompt, new)
    return request


def test_a_turn_goes_on_from_the_reply_or_from_before_the_prompts_end():
    loop = loop_of()
    text = PROMPT + served(loop, PROMPT, 10).output
    for _ in range(2):  # the first to go on leaves the state as it was
        assert served(loop, [*text, 8]).num_cached_tokens == len(text) - 1
        assert served(loop, [*text[:-2], 8, 8]).num_cached_tokens in (len(PROMPT) - MARGIN, len(text) - MARGIN)
    assert served(loop, [*PROMPT[:-MARGIN], 9]).num_cached_tokens == len(PROMPT) - MARGIN
    assert served(loop, PROMPT[:-MARGIN]).num_cached_tokens == 32  # a token must be left to read
    assert served(loop, [*text, 8], cache_salt="a").num_cached_tokens == 0


@pytest.mark.parametrize("length", range(30, 45))
def test_at_most_twice_the_margin_is_read_again(length):
    loop = loop_of()
    prompt = PROMPT[:length]
    text = prompt + served(loop, prompt, 1).output
    assert served(loop, [*text, 8]).num_cached_tokens >= length - 2 * MARGIN
    assert served(loop, [*prompt[:-1], 8, 8]).num_cached_tokens >= length - 2 * MARGIN


def test_no_state_is_kept_past_a_stop_that_the_device_did_not_see():
    loop = loop_of()
    request = make_request(PROMPT, 15)
    request.stop_ids = [*range(50, 150), 1]  # the device takes only the first few
    finish(loop, request)
    assert request.output == [1]
    assert served(loop, [*PROMPT, 1, 8]).num_cached_tokens == len(PROMPT) - MARGIN


def test_a_prompt_that_failed_leaves_nothing_to_find():
    loop = loop_of()
    finish(loop, make_request([*PROMPT[:20], NAN], 4))
    assert served(loop, PROMPT[:25]).num_cached_tokens == 0


def test_a_pool_of_one_page_goes_on_in_that_page():
    loop = loop_of(pages=1)
    text = PROMPT[:10] + served(loop, PROMPT[:10], 1).output
    assert served(loop, [*text, 8], 1).num_cached_tokens == 10
