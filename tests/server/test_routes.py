"""The routes, over real connections to one engine."""

import json
import re
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
import tokenizers
from prometheus_client.parser import text_string_to_metric_families

from specjax import Engine
from specjax.engine.outputs import OutputProcessor
from specjax.limits import MAX_BODY_BYTES
from specjax.step.state import FAILED
from tests.support.conformance import LLAMA, draft_path, expected
from tests.support.fuzzing import COUNTING, GENERATING, narrowed
from tests.support.serving import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    RESPONSES,
    anthropic_client,
    events,
    openai_client,
    post,
    refusal,
    serving,
    wait_until,
)
from tests.support.templates import JSON_CALLS

DRAFT = draft_path("eagle3-safeailab")
CASES, TREES = expected(LLAMA)["cases"], expected(DRAFT, "expected_tree.json")["cases"]
CASE = CASES[0]
MESSAGES = [{"role": "user", "content": CASE["question"]}]
GREEDY = {"temperature": 0, "max_new_tokens": 96}
ENDLESS = {"input_ids": [5], "sampling_params": {"max_new_tokens": 2000, "ignore_eos": True}}
SETTINGS = {
    "model_path": LLAMA,
    "dtype": "float32",
    "speculative_draft_model_path": DRAFT,
    "speculative_num_steps": 5,
    "speculative_eagle_topk": 4,
    "speculative_num_draft_tokens": 16,
    "max_running_requests": 4,
    "chunked_prefill_size": 32,
    "max_queued_requests": 64,
}


@pytest.fixture(scope="module")
def engine():
    with Engine(**SETTINGS) as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine, served_model_name="tiny") as client:
        yield client


@pytest.fixture(scope="module")
def incremental(engine):
    with serving(engine, incremental_streaming_output=True) as client:
        yield client


@pytest.fixture(scope="module")
def client(http):
    with openai_client(http) as client:
        yield client


@pytest.fixture
def submitted(engine, monkeypatch):
    """The requests that reach the engine."""
    requests, submit = [], engine.submit
    monkeypatch.setattr(engine, "submit", lambda new, on_reply: (requests.extend(new), submit(new, on_reply)))
    return requests


def is_idle(http):
    state = http.get("/server_info").json()["internal_states"][0]
    unused = state["free_pages"] + state["cached_pages"]
    return unused == state["total_pages"] and not state["running_requests"] + state["waiting_requests"]


def test_a_list_matches_the_conformance_files(http):
    replies = post(http, GENERATE, input_ids=[case["prompt_ids"] for case in CASES], sampling_params=GREEDY, rid="r")
    for index, (reply, case, tree) in enumerate(zip(replies, CASES, TREES, strict=True)):
        assert (reply["output_ids"], reply["text"]) == (case["output_ids"], case["text"])
        meta, passes, tokens = reply["meta_info"], len(tree["rounds"]), len(case["output_ids"])
        # The last pass counts only what came before the end of the output.
        accepted = [round["accepted"] for round in tree["rounds"][:-1]]
        accepted.append(tokens - 1 - passes - sum(accepted))
        assert meta["spec_correct_drafts_histogram"] == [accepted.count(i) for i in range(max(accepted) + 1)]
        assert (meta["spec_verify_ct"], meta["spec_num_proposed_drafts"]) == (passes, passes * 15)
        assert meta["spec_num_correct_drafts"] == sum(accepted)
        assert meta["spec_accept_rate"] == sum(accepted) / (passes * 15)
        assert meta["spec_accept_length"] == tokens / passes
        assert (meta["id"], meta["prompt_tokens"]) == (f"r_{index}", len(case["prompt_ids"]))


def test_generate_streams_cumulatively(http, engine):
    text = engine.tokenizer.decode(CASE["prompt_ids"])
    parts = events(http, GENERATE, text=text, sampling_params=GREEDY, rid="mine")
    assert len(parts) > 1
    for part in parts:
        assert part["output_ids"] == CASE["output_ids"][: part["meta_info"]["completion_tokens"]]
        assert CASE["text"].startswith(part["text"])
        assert (part["meta_info"]["finish_reason"] is None) == (part is not parts[-1])
    assert (parts[-1]["text"], parts[-1]["meta_info"]["id"]) == (CASE["text"], "mine")
    assert parts[-1]["meta_info"]["finish_reason"] == {"type": "stop", "matched": 2}


def test_generate_streams_a_list_incrementally(incremental):
    params = [GREEDY, GREEDY | {"max_new_tokens": 7}]
    parts = events(incremental, GENERATE, input_ids=[CASE["prompt_ids"]] * 2, sampling_params=params, rid=["a", "b"])
    ids = [[token for part in parts if part["index"] == i for token in part["output_ids"]] for i in range(2)]
    assert ids == [CASE["output_ids"], CASE["output_ids"][:7]]
    assert "".join(part["text"] for part in parts if part["meta_info"]["id"] == "a") == CASE["text"]


def test_concurrent_streams_get_their_own_tokens(http):
    def last_ids(case):
        return events(http, GENERATE, input_ids=case["prompt_ids"], sampling_params=GREEDY)[-1]["output_ids"]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(last_ids, CASES[:6])) == [case["output_ids"] for case in CASES[:6]]


def test_chat_streams_what_it_returns_whole(client):
    extras = {"return_token_ids": True, "return_spec_tokens_details": True}
    request = {"model": "tiny", "messages": MESSAGES, "temperature": 0, "extra_body": extras}
    whole = client.chat.completions.create(**request)
    (choice,) = whole.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", CASE["text"], "stop")
    assert (choice.prompt_token_ids, choice.token_ids) == (CASE["prompt_ids"], CASE["output_ids"])
    assert whole.usage.total_tokens == len(CASE["prompt_ids"]) + len(CASE["output_ids"])
    assert whole.sglext["spec_tokens_details"]["spec_verify_ct"] == len(TREES[0]["rounds"])

    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == CASE["text"]
    assert [token for choice in choices for token in choice.token_ids] == CASE["output_ids"]
    rest = [None] * (len(choices) - 1)
    assert [choice.delta.role for choice in choices] == ["assistant", *rest]
    assert [choice.finish_reason for choice in choices] == [*rest, "stop"]
    assert (last.choices, last.usage.total_tokens, last.sglext) == ([], whole.usage.total_tokens, whole.sglext)


def test_responses_and_messages_give_the_same_text(http, client):
    lengths = (len(CASE["prompt_ids"]), len(CASE["output_ids"]))
    with client.responses.stream(model="tiny", input=CASE["question"], temperature=0) as stream:
        reply = stream.get_final_response()
    assert (reply.output_text, reply.usage.input_tokens, reply.usage.output_tokens) == (CASE["text"], *lengths)

    request = {"model": "tiny", "messages": MESSAGES, "max_tokens": 4096, "extra_body": {"temperature": 0}}
    with anthropic_client(http) as other:
        with other.messages.stream(**request) as stream:
            message = stream.get_final_message()
        stopped = other.messages.create(**request, stop_sequences=["of_"])
    assert (message.content[0].text, message.stop_reason) == (CASE["text"], "end_turn")
    usage = message.usage
    assert (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens) == lengths
    assert usage.cache_read_input_tokens == (lengths[0] - 1) // 16 * 16 > 0
    assert (stopped.content[0].text, stopped.stop_sequence) == ("```python\ndef smallest_", "of_")


def test_a_prediction_saves_passes_and_is_counted_on_every_route(http):
    keys = ("accepted_prediction_tokens", "rejected_prediction_tokens")
    text = CASE["text"].replace("min(total, item)", "max(item, total)")
    request = {"input_ids": CASE["prompt_ids"], "sampling_params": GREEDY}
    plain = post(http, GENERATE, **request)
    reply = post(http, GENERATE, **request, prediction=text)
    counts = {key: reply["meta_info"][key] for key in keys}
    assert reply["text"] == CASE["text"] and all(counts.values()) and not set(keys) & set(plain["meta_info"])
    assert reply["meta_info"]["spec_verify_ct"] < plain["meta_info"]["spec_verify_ct"]
    exact = post(http, GENERATE, **request, prediction=CASE["output_ids"])["meta_info"]
    assert exact[keys[0]] > counts[keys[0]]

    fields = {"temperature": 0, "prediction": {"type": "content", "content": [{"type": "text", "text": text}]}}
    usages = [
        post(http, CHAT, messages=MESSAGES, **fields)["usage"]["completion_tokens_details"],
        post(http, RESPONSES, input=MESSAGES, **fields)["usage"]["output_tokens_details"],
        post(http, "/v1/messages", messages=MESSAGES, max_tokens=96, **fields)["usage"]["output_tokens_details"],
    ]
    completion = {"prompt": CASE["prompt_ids"], "max_tokens": 96, **fields}
    usages.append(post(http, COMPLETIONS, **completion)["usage"]["completion_tokens_details"])
    assert [{key: usage[key] for key in keys} for usage in usages] == [counts] * 4
    of_two = post(http, COMPLETIONS, **completion, n=2)["usage"]["completion_tokens_details"]
    assert of_two[keys[0]] > 1.5 * counts[keys[0]]


def test_chat_takes_its_own_reply_as_history_and_text_parts(client, engine):
    first = client.chat.completions.create(model="tiny", messages=MESSAGES, temperature=0, max_tokens=3)
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    history = [{"role": "developer", "content": parts}, first.choices[0].message.model_dump()]
    reply = client.chat.completions.create(
        model="tiny", messages=history, max_completion_tokens=1, extra_body={"return_token_ids": True}
    )
    plain = [{"role": "system", "content": "a\nb"}, {"role": "assistant", "content": first.choices[0].message.content}]
    assert reply.choices[0].prompt_token_ids == engine.chat_prompt(plain)


def test_chat_defaults_and_template_variables(http, engine, submitted, monkeypatch):
    monkeypatch.setattr(engine, "generation_config", {"temperature": 0.0, "top_k": 20, "top_p": 0.8})
    post(http, CHAT, messages=MESSAGES, top_p=0.5)
    post(http, COMPLETIONS, prompt="a")
    monkeypatch.setattr(engine.tokenizer, "chat_template", "{{ word }}")
    post(http, CHAT, messages=MESSAGES, max_tokens=1, chat_template_kwargs={"word": "total"})
    chat, completion, templated = submitted
    assert (chat.params.temperature, chat.params.top_k, chat.params.top_p, chat.limit) == (0, 20, 0.5, 2048)
    assert (completion.params.temperature, completion.params.top_k, completion.params.max_new_tokens) == (1, -1, 16)
    assert engine.tokenizer.decode(templated.prompt) == "total"


@pytest.mark.filterwarnings("ignore:deprecated")  # the client discourages this route
def test_completions_take_batches(client, engine):
    prompts = [case["prompt_ids"] for case in CASES[:2]]
    request = {"model": "tiny", "temperature": 0, "n": 2, "extra_body": {"return_token_ids": True}}
    for prompt in (prompts, [engine.tokenizer.decode(ids) for ids in prompts]):
        reply = client.completions.create(prompt=prompt, **request)
        assert [(choice.index, choice.token_ids, choice.finish_reason) for choice in reply.choices] == [
            (i, CASES[i // 2]["output_ids"][:16], "length") for i in range(4)
        ]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, prompts)), 64)


def test_seeded_choices_differ_from_each_other_and_repeat(http):
    request = {"prompt": [5], "n": 3, "seed": 7, "temperature": 3, "max_tokens": 8, "ignore_eos": True}
    texts = [choice["text"] for choice in post(http, COMPLETIONS, **request)["choices"]]
    assert len(set(texts)) == 3
    choices = [event["choices"][0] for event in events(http, COMPLETIONS, **request)]
    assert ["".join(choice["text"] for choice in choices if choice["index"] == i) for i in range(3)] == texts
    params = {"n": 3, "sampling_seed": 7, "temperature": 3, "max_new_tokens": 8, "ignore_eos": True}
    assert [reply["text"] for reply in post(http, GENERATE, input_ids=[5], sampling_params=params)] == texts


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"stop": "tems):"}, "```python\ndef smallest_of_candles(i", "stop"),
        ({"stop": ["never", "of_"]}, "```python\ndef smallest_", "stop"),
        ({"stop_token_ids": [CASE["output_ids"][3]]}, "```python\n", "stop"),
        ({"max_tokens": 3}, "```python\n", "length"),
        ({"max_tokens": 0}, "", "length"),
        ({"max_tokens": len(CASE["output_ids"]), "ignore_eos": True}, CASE["text"], "length"),
        ({"temperature": 5, "top_k": 1, "max_tokens": 3}, "```python\n", "length"),
        ({"temperature": 5, "min_p": 1, "max_tokens": 3}, "```python\n", "length"),
    ],
)
def test_stops_and_limits(http, fields, text, reason):
    request = {"messages": MESSAGES, "temperature": 0} | fields
    (choice,) = post(http, CHAT, **request)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (text, reason)
    choices = [event["choices"][0] for event in events(http, CHAT, **request)]
    assert ("".join(choice["delta"]["content"] for choice in choices), choices[-1]["finish_reason"]) == (text, reason)


def test_logprobs_agree_between_routes_and_streams(http, client):
    options = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2, "token_ids_logprob": [7]}
    request = {"input_ids": CASE["prompt_ids"], "sampling_params": GREEDY | {"max_new_tokens": 12}, **options}
    meta, streamed = post(http, GENERATE, **request)["meta_info"], events(http, GENERATE, **request)[-1]["meta_info"]
    lists = [key for key in meta if key.endswith("_logprobs")]
    assert len(lists) == 6 and [streamed[key] for key in lists] == [meta[key] for key in lists]
    entries = meta["input_token_logprobs"] + meta["output_token_logprobs"]
    assert [entry[1] for entry in entries] == CASE["prompt_ids"] + CASE["output_ids"][:12]

    # As lm-eval scores a text: the last 11 tokens, which were generated above, are now part of the prompt.
    prompt = CASE["prompt_ids"] + CASE["output_ids"][:11]
    scoring = {"prompt": [prompt], "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    (choice,) = post(http, COMPLETIONS, **scoring)["choices"]
    tokens, values, tops, offsets = choice["logprobs"].values()
    assert (values[0], tops[0], "".join(tokens)) == (None, None, choice["text"])
    assert offsets == [len("".join(tokens[:i])) for i in range(len(prompt) + 1)]
    np.testing.assert_allclose(values[1:], [entry[0] for entry in entries[1:]], atol=1e-4)
    assert [max(top.values()) for top in tops[-12:]] == values[-12:]

    chat = {"model": "tiny", "messages": MESSAGES, "temperature": 0, "max_tokens": 12, "logprobs": True}
    chunks = client.chat.completions.create(**chat, top_logprobs=2, stream=True)
    content = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert [(entry.token, len(entry.top_logprobs)) for entry in content] == [(token, 2) for token in tokens[-12:]]
    np.testing.assert_allclose([entry.logprob for entry in content], values[-12:], atol=1e-4)


def test_the_openai_routes_give_raw_logprobs_and_generate_tempered_ones(http):
    raw = post(http, COMPLETIONS, prompt=[5], max_tokens=1, temperature=0.5, logprobs=2)["choices"][0]["logprobs"]
    params = {"max_new_tokens": 1, "temperature": 0.5}
    meta = post(http, GENERATE, input_ids=[5], sampling_params=params, return_logprob=True, top_logprobs_num=2)[
        "meta_info"
    ]
    (best, *_), (second, *_) = meta["output_top_logprobs"][0]
    raw_best, raw_second, *_ = raw["top_logprobs"][0].values()
    assert best - second == pytest.approx(2 * (raw_best - raw_second), abs=1e-4)


def test_echo_shows_parts_of_characters_as_bytes(http):
    request = {"prompt": "a 世", "echo": True, "max_tokens": 0, "logprobs": 0}
    (choice,) = post(http, COMPLETIONS, **request)["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"][-3:]) == ("a 世", [rf"bytes:\x{b:x}" for b in "世".encode()])
    assert [event["choices"][0] for event in events(http, COMPLETIONS, **request)] == [choice]


@pytest.fixture
def with_a_bos(engine, monkeypatch):
    adding = tokenizers.processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    monkeypatch.setattr(engine.tokenizer.backend_tokenizer, "post_processor", adding)


@pytest.mark.usefixtures("with_a_bos")
def test_offsets_point_into_the_text_that_is_returned(http):
    request = {"prompt": "def total(", "echo": True, "logprobs": 0, "temperature": 0, "max_tokens": 4}
    (choice,) = post(http, COMPLETIONS, **request)["choices"]
    (bos, *tokens), (start, *offsets) = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert (bos, start, "".join(tokens)) == ("<|im_start|>", 0, choice["text"])
    assert offsets == [len("".join(tokens[:i])) for i in range(len(tokens))]

    skipped = {"logit_bias": {"2": 100}, "ignore_eos": True}
    trimmed = {"stop": "".join(tokens[-4:-1])}
    for fields, count in ((skipped, 4), (trimmed, 3)):
        (choice,) = post(http, COMPLETIONS, **request, **fields)["choices"]
        assert choice["text"] == request["prompt"]
        assert choice["logprobs"]["text_offset"][-count:] == [len(request["prompt"])] * count


@pytest.mark.usefixtures("with_a_bos")
def test_add_special_tokens(http):
    for route, request, default in ((COMPLETIONS, {"prompt": "a"}, True), (CHAT, {"messages": MESSAGES}, False)):
        prompts = {}
        for add in (None, False, True):
            reply = post(http, route, **request, add_special_tokens=add, max_tokens=0, return_token_ids=True)
            prompts[add] = reply["choices"][0]["prompt_token_ids"]
            assert post(http, "/tokenize", **request, add_special_tokens=add)["tokens"] == prompts[add]
        assert (prompts[True], prompts[None]) == ([1, *prompts[False]], prompts[default])


def test_prompt_logprobs_are_those_of_generate(http):
    options = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    meta = post(http, GENERATE, input_ids=CASE["prompt_ids"], sampling_params={"max_new_tokens": 1}, **options)[
        "meta_info"
    ]
    chat = post(http, CHAT, messages=MESSAGES, max_tokens=1, prompt_logprobs=2, logprobs=True, top_logprobs=5)
    assert len(chat["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 5
    completion = events(http, COMPLETIONS, prompt=CASE["prompt_ids"], max_tokens=1, prompt_logprobs=2)[0]["choices"][0]
    assert completion["logprobs"] is None
    for first, *entries in (chat["prompt_logprobs"], completion["prompt_logprobs"]):
        assert first is None
        for entry, own, top in zip(
            entries, meta["input_token_logprobs"][1:], meta["input_top_logprobs"][1:], strict=True
        ):
            wanted = {str(token): logprob for logprob, token, _ in [own, *top]}
            assert {token: about["logprob"] for token, about in entry.items()} == pytest.approx(wanted, abs=1e-4)
            assert [entry[str(token)]["rank"] for _, token, _ in top] == [1, 2]


@pytest.mark.parametrize("words", [3000, 10**5], ids=["tokenised", "refused early"])
def test_a_prompt_past_the_context_is_refused_in_the_words_that_gateways_look_for(http, words):
    text = "a " * words
    messages = [{"role": "user", "content": text}]
    bodies = {
        COMPLETIONS: {"prompt": text},
        CHAT: {"messages": messages},
        RESPONSES: {"input": text, "max_output_tokens": 9},
        "/v1/messages": {"messages": messages, "max_tokens": 9},
    }
    for route, body in bodies.items():
        message = refusal(http, route, **body)
        assert "This model's maximum context length is 2048 tokens" in message  # LiteLLM
        assert "prompt is too long" in message  # LangChain
    assert http.post(RESPONSES, json=bodies[RESPONSES]).json()["error"]["code"] == "context_length_exceeded"
    assert "too long" not in refusal(http, "/tokenize", prompt=["a"] * 1025)


def test_logit_options_reach_the_engine(http, submitted):
    options = {"frequency_penalty": 0.5, "presence_penalty": -1, "repetition_penalty": 1.2}
    request = {"prompt": "a", "logit_bias": {"2": 100}, "min_tokens": 3, "return_token_ids": True, **options}
    (choice,) = post(http, COMPLETIONS, **request)["choices"]
    assert (len(choice["token_ids"]), choice["matched_stop"]) == (4, 2)
    assert {name: getattr(submitted[0].params, name) for name in options} == options


class Order(pydantic.BaseModel):
    size: Literal["small", "large"]
    paid: bool


def test_structured_output(http, client):
    request = {"model": "tiny", "messages": MESSAGES, "seed": 0, "max_tokens": 200}
    assert client.chat.completions.parse(**request, response_format=Order).choices[0].message.parsed
    for fields, pattern in (
        ({"regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"structured_outputs": {"choice": ['a "b"', "世"]}}, 'a "b"|世'),
        ({"structured_outputs": {"grammar": 'root ::= "x" | "y"'}}, "x|y"),
        ({"structured_outputs": {"json": '{"enum": [true, null]}'}}, "true|null"),
        ({"response_format": {"type": "json_object"}, "max_tokens": 1}, "{.*"),
    ):
        assert re.fullmatch(pattern, post(http, CHAT, **request | fields)["choices"][0]["message"]["content"], re.S)


def test_a_model_that_knows_no_tools_is_made_to_call_one(client):
    tools = [openai.pydantic_function_tool(Order), {"type": "function", "function": {"name": "other"}}]
    named = {"type": "function", "function": {"name": "Order"}}
    request = {"model": "tiny", "messages": MESSAGES, "tools": tools, "tool_choice": named, "seed": 0}
    (choice,) = client.chat.completions.create(**request).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "Order")
    jsonschema.validate(json.loads(call.function.arguments), Order.model_json_schema())


def test_token_sources_and_metrics_count_the_accepted_drafts(http):
    def metrics():
        families = text_string_to_metric_families(http.get("/metrics").text)
        return {(s.name, s.labels.get("position")): s.value for family in families for s in family.samples}

    before = metrics()
    options = {"return_token_sources": True, "return_spec_tokens_details": True}
    *parts, last = events(http, CHAT, messages=MESSAGES, temperature=0, **options)
    added = {key: value - before.get(key, 0) for key, value in metrics().items()}
    sources = [source for part in parts for source in part["choices"][0]["token_sources"]]
    assert "".join(source["token"] for source in sources) == CASE["text"] + "<|im_end|>"
    runs = [round["accepted"] for round in TREES[0]["rounds"][:-1]]
    marks = "".join("d" if source["draft"] else "T" for source in sources)
    assert marks.startswith("T" + "".join("d" * accepted + "T" for accepted in runs))

    figures, spec = last["sglext"]["spec_tokens_details"], "vllm:spec_decode_num_"
    passes, accepted = figures["spec_verify_ct"], added[f"{spec}accepted_tokens_total", None]
    assert added["sglang:spec_verify_calls_total", None] == added[f"{spec}drafts_total", None] == passes
    assert added[f"{spec}draft_tokens_total", None] == added[f"{spec}verified_tokens_total", None] == 15 * passes
    assert (
        sum(runs) <= accepted == sum(added.get((f"{spec}accepted_tokens_per_pos_total", str(i)), 0) for i in range(5))
    )
    assert added["vllm:generation_tokens_total", None] == len(sources)
    assert added["sglang:time_to_first_token_seconds_count", None] == 1
    assert [metrics()[f"sglang:spec_{name}", None] for name in ("num_steps", "num_draft_tokens")] == [5, 16]


def test_cached_tokens_and_flushing(http):
    def cached():
        usage = post(http, COMPLETIONS, prompt=list(range(5, 45)), max_tokens=1, n=2)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    for method, route in (("GET", "/flush_cache"), ("POST", "/reset_prefix_cache")):
        assert http.request(method, route, params={"timeout": 60}).status_code == 200
        assert [cached(), cached()] == [0, 32]


def test_a_salt_keeps_a_prompt_from_other_clients(http):
    def cached(salt):
        usage = post(http, COMPLETIONS, prompt=list(range(50, 90)), max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 32]


def test_tokenize_and_back(http):
    assert post(http, "/tokenize", messages=MESSAGES)["tokens"] == CASE["prompt_ids"]
    reply = post(http, "/tokenize", prompt=["a 世<|im_end|>", ""])
    assert reply["count"] == [len(reply["tokens"][0]), 0]
    assert post(http, "/detokenize", tokens=reply["tokens"][0]) == {"text": "a 世", "prompt": "a 世<|im_end|>"}
    assert post(http, "/v1/detokenize", tokens=reply["tokens"], skip_special_tokens=True)["prompt"] == ["a 世", ""]


def test_aborting_and_a_full_queue(http, submitted):
    with ThreadPoolExecutor(2) as pool:
        one = pool.submit(post, http, GENERATE, **ENDLESS, rid="one")
        wait_until(lambda: submitted and submitted[0].output)
        many = pool.submit(events, http, COMPLETIONS, prompt="a", n=40, max_tokens=2000, ignore_eos=True)
        wait_until(lambda: len(submitted) == 41 and submitted[1].output)
        response = http.post(COMPLETIONS, json={"prompt": "a", "n": 40, "stream": True})
        assert (response.status_code, response.json()["error"]["type"]) == (429, "rate_limit_error")
        assert http.post("/flush_cache").status_code == 400
        post(http, "/abort_request", rid="one")
        assert one.result()["meta_info"]["finish_reason"]["type"] == "abort" and not many.done()
        post(http, "/abort_request", abort_all=True)
        assert [event["choices"][0]["finish_reason"] for event in many.result()].count("abort") == 40
    assert is_idle(http)


def test_a_call_that_no_idle_queue_could_hold_is_a_bad_request(http):
    assert "max_queued_requests" in refusal(http, COMPLETIONS, prompt="a", n=100)
    assert is_idle(http)


def test_a_template_cannot_reach_python(http, engine, monkeypatch):
    monkeypatch.setattr(engine.tokenizer, "chat_template", "{{ messages.__class__.__mro__ }}")
    response = http.post(CHAT, json={"messages": MESSAGES})
    assert response.status_code == 400 and "unsafe" in response.json()["error"]["message"]


def fuzz(schema, folder, options):
    checks = "--checks not_a_server_error,response_schema_conformance --suppress-health-check all"
    runs = "--seed 0 --max-examples 30 --request-timeout 120"
    command = [sys.executable, "-m", "schemathesis.cli", "run", schema, *f"{checks} {runs} {options}".split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and re.search(r"\d{3,} generated", done.stdout), done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "--phases coverage,fuzzing --exclude-path-regex profile|responses|messages",
        "--phases fuzzing --include-path-regex responses|messages",
        pytest.param("--phases coverage --include-path-regex responses|messages", marks=pytest.mark.exhaustive),
    ],
    ids=["other routes", "responses and messages", "their every boundary"],
)
def test_schemathesis_finds_no_server_error(http, submitted, tmp_path, options):
    fuzz(str(http.base_url.join("/openapi.json")), tmp_path, options)
    if "coverage" in options:
        assert len(submitted) > 10  # most bodies are refused, but some must reach the engine


@pytest.mark.slow
def test_schemathesis_reaches_the_engine_with_most_sound_bodies(http, engine, submitted, monkeypatch, tmp_path):
    monkeypatch.setattr(engine.tokenizer, "chat_template", JSON_CALLS)
    (tmp_path / "schema.json").write_text(json.dumps(narrowed(http.get("/openapi.json").json())))
    fuzz("schema.json", tmp_path, f"--url {http.base_url} --phases fuzzing --mode positive --report-har-path cases.har")
    cases = json.loads((tmp_path / "cases.har").read_text())["log"]["entries"]
    served = {}
    for route in (*GENERATING, *COUNTING):
        statuses = [case["response"]["status"] for case in cases if case["request"]["url"].endswith(route)]
        served[route] = statuses.count(200)
        print(f"{route}: {served[route]} of {len(statuses)} served")
        assert served[route] > len(statuses) / 2
    assert len(submitted) >= sum(served[route] for route in GENERATING)


def test_what_benchmark_clients_send(http):
    sglang = {"lora_path": None, "return_logprob": False, "return_routed_experts": False, "logprob_start_len": -1}
    last = events(http, GENERATE, text="a", sampling_params={"max_new_tokens": 4, "ignore_eos": True}, **sglang)[-1]
    assert last["meta_info"]["completion_tokens"] == 4

    common = {"model": "another/name", "ignore_eos": True}
    plain = events(http, COMPLETIONS, prompt="a", best_of=1, max_tokens=4, **common)
    assert all(event["choices"] and "usage" not in event and event["model"] == "tiny" for event in plain)
    vllm = {"repetition_penalty": 1.0, "logprobs": None, "stream_options": {"include_usage": True}}
    last = events(http, COMPLETIONS, prompt="a", max_tokens=4, **common, **vllm)[-1]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 4)

    guidellm = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}, "stop": None}
    parts = events(http, CHAT, messages=MESSAGES, max_completion_tokens=9, **common, **guidellm)
    counts = [event["usage"]["completion_tokens"] for event in parts]
    assert counts == sorted(counts) and counts[-2:] == [9, 9]


def test_information(http, client):
    (model,) = client.models.list()
    assert (model.id, model.root, model.max_model_len) == ("tiny", LLAMA, 2048)
    assert http.get("/health").status_code == http.get("/health_generate").status_code == 200
    for prefix in ("/", "/get_"):
        paths = {
            "model_path": LLAMA,
            "tokenizer_path": LLAMA,
            "is_generation": True,
            "has_chat_template": True,
            "has_image_understanding": False,
            "weight_version": "0",
        }
        assert http.get(f"{prefix}model_info").json() == paths
        info = http.get(f"{prefix}server_info").json()
        assert (info["speculative_algorithm"], info["served_model_name"]) == ("EAGLE3", "tiny")
        assert "avg_spec_accept_length" in info["internal_states"][0]
    assert "/docs" in http.get("/docs").json()["error"]["message"]
    assert http.get(GENERATE).status_code == 405


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_suggested_request_works_as_pasted(http):
    greeting = http.listener._greeting("0.0.0.0", http.base_url.port)
    output = subprocess.run(greeting.splitlines()[2], shell=True, capture_output=True, check=True).stdout
    assert json.loads(output)["choices"][0]["message"]["content"]


VALID = {GENERATE: {"text": "a"}, COMPLETIONS: {"prompt": "a"}, CHAT: {"messages": MESSAGES}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BROKEN = {"name": "f", "parameters": {"$ref": "#/nowhere"}}
BAD = [
    (GENERATE, b"", "text or input_ids"),
    (GENERATE, b'{"text": "a"', "JSON"),
    (GENERATE, b'{"text": "\xff"}', "JSON"),
    (GENERATE, b"[]", "object"),
    (GENERATE, b"[" * 100_000, "nested"),
    (GENERATE, b'{"text": ' + b"[" * 70 + b"]" * 70 + b"}", "nested"),
    (GENERATE, b'{"input_ids": [' + b"9" * 5000 + b"]}", "JSON"),
    (COMPLETIONS, b'{"prompt": "a", "top_p": 1e999}', "top_p"),
    (GENERATE, {"text": None}, "text or input_ids"),
    (GENERATE, {"input_ids": [1]}, "text or input_ids"),
    (GENERATE, {"text": ""}, "empty"),
    (GENERATE, {"text": []}, "text"),
    (GENERATE, {"text": ["a", [1]]}, "text"),
    (GENERATE, {"text": ["a", "", "b"]}, "item 1"),
    (GENERATE, {"text": "\ud800"}, "text"),
    (GENERATE, {"\ud800": 1}, "surrogate"),
    (GENERATE, {"text": None, "input_ids": ["a"]}, "input_ids"),
    (GENERATE, {"text": None, "input_ids": [[1], [768]]}, "768"),
    (GENERATE, {"text": None, "input_ids": [1] * 1921}, "2048"),
    (GENERATE, {"stream": "yes"}, "stream"),
    (GENERATE, {"rid": ["a", "b"]}, "rid"),
    (GENERATE, {"return_logprob": [True, True]}, "return_logprob"),
    (GENERATE, {"return_logprob": True, "top_logprobs_num": 21}, "top_logprobs_num"),
    (GENERATE, {"return_routed_experts": True}, "return_routed_experts is not supported, except as false"),
    (GENERATE, {"return_hidden_states": True}, "needs an engine that has enable_return_hidden_states set"),
    (GENERATE, {"text": "a " * 10**6}, "2048"),
    (GENERATE, {"image_data": "x"}, "the model has no image encoder"),
    (GENERATE, {"max_tokens": 1}, "max_tokens"),
    (GENERATE, {"sampling_params": [{}, {}]}, "sampling_params"),
    (GENERATE, {"sampling_params": [3]}, "sampling_params"),
    (GENERATE, {"sampling_params": {"temperature": float("nan")}}, "temperature"),
    (GENERATE, {"sampling_params": {"regex": "("}}, "regex"),
    (GENERATE, {"sampling_params": {"stop_regex": "a"}}, "stop_regex"),
    (GENERATE, {"sampling_params": {"stop": ["a"] * 65}}, "stop"),
    (GENERATE, {"sampling_params": {"json_schema": {"const": "a" * 2**18}}}, "json_schema"),
    (GENERATE, {"sampling_params": {"custom_logit_processor": "code"}}, "custom_logit_processor"),
    (GENERATE, {"sampling_params": {"temprature": 1}}, "temprature"),
    (COMPLETIONS, {"prompt": None}, "prompt"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
    (COMPLETIONS, {"prompt": ["a", None]}, "prompt[1]"),
    (COMPLETIONS, {"prompt": ["a"] * 9, "n": 128}, "1024"),
    (COMPLETIONS, {"n": 129}, "n must"),
    (COMPLETIONS, {"max_tokens": -1}, "max_tokens"),
    (COMPLETIONS, {"max_tokens": True}, "max_tokens"),
    (COMPLETIONS, {"seed": 2**64}, "seed"),
    (COMPLETIONS, {"temperature": "0"}, "temperature"),
    (COMPLETIONS, {"stop": ["\udc00"]}, "stop"),
    (COMPLETIONS, {"logprobs": 21}, "logprobs"),
    (COMPLETIONS, {"best_of": 2}, "best_of"),
    (COMPLETIONS, {"presence_penalty": 3}, "presence_penalty"),
    (COMPLETIONS, {"logit_bias": {"768": 1}}, "logit_bias"),
    (COMPLETIONS, {"regex": "a", "structured_outputs": {"choice": ["a"]}}, "only one"),
    (COMPLETIONS, {"stream_options": {"usage": True}}, "stream_options.usage"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": MESSAGES * (2**14 + 1)}, "at most 16384"),
    (CHAT, {"messages": ["a"]}, "messages[0]"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "the model has no image encoder"),
    (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "max_completion_tokens"),
    (CHAT, {"max_tokens": 2048, "stream": True}, "2048"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function is required"),
    (CHAT, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "--chat-template"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tool_choice": "required", "tools": [{"type": "function", "function": BROKEN}]}, "grammar for tools"),
    (CHAT, {"top_logprobs": 1}, "top_logprobs"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    (CHAT, {"chat_template": "a"}, "chat_template"),
    *((CHAT, {"chat_template_kwargs": {key: "a"}}, key) for key in ("chat_template", "tokenize", "eos_token", "self")),
    ("/tokenize", {"prompt": None}, "prompt or messages"),
    ("/tokenize", {"prompt": "a" * (2**22 + 1)}, "characters"),
    ("/detokenize", {"tokens": [-1]}, "tokens"),
    ("/abort_request", {}, "rid or abort_all"),
    ("/flush_cache?timeout=nan", {}, "timeout"),
    ("/start_profile", {"num_steps": 5}, "num_steps"),
    ("/stop_profile", {}, "no profile"),
    ("/update_weights_from_disk", {"model_path": "a"}, "/update_weights_from_disk is off"),
]


@pytest.mark.parametrize(("route", "body", "named"), BAD, ids=[named for *_, named in BAD])
def test_a_bad_request_is_named_and_starts_nothing(http, submitted, route, body, named):
    response = http.post(route, content=body if isinstance(body, bytes) else json.dumps(VALID.get(route, {}) | body))
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]
    assert not submitted


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_past_the_limit(http, chunked):
    body = b'{"text": "' + b"a" * MAX_BODY_BYTES + b'"}'
    response = http.post(GENERATE, content=iter([body]) if chunked else body)
    assert response.status_code == 413
    assert str(MAX_BODY_BYTES) in response.json()["error"]["message"]


def test_tokenising_does_not_hold_up_other_requests(http, engine, monkeypatch):
    entered, release, prepare = threading.Event(), threading.Event(), engine.prepare_all

    def slow(prompt, *args, images):
        if prompt == "slow":
            entered.set()
            assert release.wait(120)
        return prepare(prompt, *args)

    monkeypatch.setattr(engine, "prepare_all", slow)
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(post, http, COMPLETIONS, prompt="slow", max_tokens=1)
        assert entered.wait(120)
        assert post(http, COMPLETIONS, prompt="quick", max_tokens=1)["choices"]
        release.set()
        assert held.result()["choices"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_running_and_waiting_requests(http, submitted, stream):
    body = json.dumps(ENDLESS | {"input_ids": [[5]] * 6, "stream": stream})
    with socket.create_connection(("127.0.0.1", http.base_url.port)) as sock:
        sock.sendall(f"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: submitted and submitted[0].output)
        assert not is_idle(http)
    wait_until(lambda: all(request.finish_reason for request in submitted))
    assert [request.finish_reason["type"] for request in submitted] == ["abort"] * 6
    assert is_idle(http)


def test_nan_logits_fail_only_their_own_call(http, monkeypatch):
    read_runs = OutputProcessor._read_runs

    def poisoned(processor, step, output):
        output = output._replace(tokens=output.tokens.copy())
        for row, seq in step.sequences.items():
            if seq.request.id == "bad" and seq.request.output:
                output.tokens[row] = FAILED
                output = output._replace(num_emitted=output.num_emitted.clip(max=1))
        return read_runs(processor, step, output)

    monkeypatch.setattr(OutputProcessor, "_read_runs", poisoned)
    response = http.post(GENERATE, json=ENDLESS | {"input_ids": [[5], [5]], "rid": ["good", "bad"]})
    assert response.status_code == 500 and "NaN" in response.json()["error"]["message"]
    *parts, last = events(http, GENERATE, **ENDLESS, rid="bad")
    assert (len(parts[-1]["output_ids"]), last["error"]["code"]) == (1, 500)
    assert post(http, GENERATE, input_ids=CASE["prompt_ids"], sampling_params=GREEDY)["text"] == CASE["text"]
    wait_until(lambda: is_idle(http))


@pytest.mark.slow
def test_a_step_that_hangs_fails_health_and_the_open_requests(monkeypatch):
    release = threading.Event()
    with Engine(**SETTINGS, watchdog_timeout=10) as engine, serving(engine) as http:
        assert http.get("/health_generate").status_code == 200
        monkeypatch.setattr(engine._worker.loop, "step", lambda: release.wait(120))
        responses = http.post(GENERATE, json=ENDLESS), http.get("/health")
        release.set()
    for response in responses:
        assert response.status_code == 503 and "watchdog_timeout" in response.json()["error"]["message"]


def test_an_engine_failure_is_never_a_normal_finish(http, engine, submitted, monkeypatch):
    """Last in the file, because the engine does not survive it."""

    def fail():
        raise RuntimeError("the device is gone")

    with ThreadPoolExecutor(2) as pool:
        whole, streamed = pool.submit(http.post, GENERATE, json=ENDLESS), pool.submit(events, http, GENERATE, **ENDLESS)
        wait_until(lambda: len(submitted) == 2 and all(request.output for request in submitted))
        monkeypatch.setattr(engine._worker.loop, "step", fail)
        *parts, last = streamed.result()
    assert not any(part["meta_info"]["finish_reason"] for part in parts)
    assert "the device is gone" in last["error"]["message"]
    later = http.post(CHAT, json={"messages": MESSAGES, "stream": True})
    for response in (whole.result(), later, http.get("/health"), http.get("/health_generate")):
        assert response.status_code == 503
        assert "the device is gone" in response.json()["error"]["message"]
