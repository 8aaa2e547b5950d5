"""The routes, over real connections to one engine."""

import contextlib
import json
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from specjax import Engine, cli
from specjax.engine.request import Request
from specjax.serve import listen
from specjax.server.body import MAX_BYTES
from specjax.server.listener import Listener
from specjax.server.settings import ServerSettings
from specjax.step.state import FAILED
from tests.support import LLAMA, draft_path, expected

DRAFT = draft_path("eagle3-safeailab")
CASES, TREES = expected(LLAMA)["cases"], expected(DRAFT, "expected_tree.json")["cases"]
CASE = CASES[0]
MESSAGES = [{"role": "user", "content": CASE["question"]}]
GREEDY = {"temperature": 0, "max_new_tokens": 96}
ENDLESS = {"input_ids": [5], "sampling_params": {"max_new_tokens": 2000, "ignore_eos": True}}
GENERATE, COMPLETIONS, CHAT = "/generate", "/v1/completions", "/v1/chat/completions"
SETTINGS = {
    "model_path": LLAMA,
    "dtype": "float32",
    "speculative_draft_model_path": DRAFT,
    "speculative_num_steps": 5,
    "speculative_eagle_topk": 4,
    "speculative_num_draft_tokens": 16,
    "max_running_requests": 4,
    "chunked_prefill_size": 32,
    "served_model_name": "tiny",
}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def serving(engine, **settings):
    """Leaving this closes the engine."""
    with listen("127.0.0.1", 0) as sock:
        listener = Listener(engine, ServerSettings(**SETTINGS, **settings))
        url = f"http://127.0.0.1:{sock.getsockname()[1]}"
        thread = threading.Thread(target=listener.run, args=([sock],))
        thread.start()
        try:
            wait_until(lambda: listener.started)
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield client
        finally:
            listener.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def engine():
    with Engine(**cli.engine_options(ServerSettings(**SETTINGS))) as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine) as client:
        yield client


@pytest.fixture(scope="module")
def incremental(engine):
    with serving(engine, incremental_streaming_output=True) as client:
        yield client


@pytest.fixture(scope="module")
def client(http):
    with openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def submitted(engine, monkeypatch):
    """The requests that reach the engine."""
    requests, submit = [], engine.submit
    monkeypatch.setattr(engine, "submit", lambda new, on_reply: (requests.extend(new), submit(new, on_reply)))
    return requests


def post(http, route, **body):
    response = http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def events(http, route, **body):
    response = http.post(route, json={**body, "stream": True})
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    *blocks, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(block.startswith("data: ") for block in blocks)
    return [json.loads(block.removeprefix("data: ")) for block in blocks]


def is_idle(http):
    state = http.get("/server_info").json()["internal_states"][0]
    return state["free_pages"] == state["total_pages"] and not state["running_requests"] + state["waiting_requests"]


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
    assert (last.choices, last.usage, last.sglext) == ([], whole.usage, whole.sglext)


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
        paths = {"model_path": LLAMA, "tokenizer_path": LLAMA, "is_generation": True}
        assert http.get(f"{prefix}model_info").json() == paths
        info = http.get(f"{prefix}server_info").json()
        assert (info["speculative_algorithm"], info["served_model_name"]) == ("EAGLE3", "tiny")
        assert "avg_spec_accept_length" in info["internal_states"][0]
    assert "/metrics" in http.get("/metrics").json()["error"]["message"]
    assert http.get(GENERATE).status_code == 405


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_suggested_request_works_as_pasted(http, engine):
    greeting = Listener(engine, ServerSettings(**SETTINGS))._greeting("0.0.0.0", http.base_url.port)
    output = subprocess.run(greeting.splitlines()[2], shell=True, capture_output=True, check=True).stdout
    assert json.loads(output)["choices"][0]["message"]["content"]


VALID = {GENERATE: {"text": "a"}, COMPLETIONS: {"prompt": "a"}, CHAT: {"messages": MESSAGES}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BAD = [
    (GENERATE, b"", "JSON"),
    (GENERATE, b'{"text": "a"', "JSON"),
    (GENERATE, b'{"text": "\xff"}', "JSON"),
    (GENERATE, b"[]", "object"),
    (GENERATE, b"[" * 100_000, "nested"),
    (GENERATE, b'{"text": ' + b"[" * 40 + b"]" * 40 + b"}", "nested"),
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
    (GENERATE, {"return_logprob": True}, "return_logprob"),
    (GENERATE, {"image_data": "x"}, "image_data"),
    (GENERATE, {"max_tokens": 1}, "max_tokens"),
    (GENERATE, {"sampling_params": [{}, {}]}, "sampling_params"),
    (GENERATE, {"sampling_params": [3]}, "sampling_params"),
    (GENERATE, {"sampling_params": {"temperature": float("nan")}}, "temperature"),
    (GENERATE, {"sampling_params": {"regex": "a"}}, "regex"),
    (GENERATE, {"sampling_params": {"temprature": 1}}, "temprature"),
    (COMPLETIONS, {"prompt": None}, "prompt"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
    (COMPLETIONS, {"prompt": ["a", None]}, "item 1"),
    (COMPLETIONS, {"prompt": ["a"] * 9, "n": 128}, "1024"),
    (COMPLETIONS, {"n": 129}, "n must"),
    (COMPLETIONS, {"max_tokens": -1}, "max_tokens"),
    (COMPLETIONS, {"max_tokens": True}, "max_tokens"),
    (COMPLETIONS, {"seed": 2**64}, "seed"),
    (COMPLETIONS, {"temperature": "0"}, "temperature"),
    (COMPLETIONS, {"stop": ["\udc00"]}, "stop"),
    (COMPLETIONS, {"logprobs": 0}, "logprobs"),
    (COMPLETIONS, {"echo": True}, "echo"),
    (COMPLETIONS, {"presence_penalty": 0.5}, "presence_penalty"),
    (COMPLETIONS, {"stream_options": {"usage": True}}, "stream_options.usage"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": ["a"]}, "messages[0]"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "image_url"),
    (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "max_completion_tokens"),
    (CHAT, {"max_tokens": 2048, "stream": True}, "2048"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools"),
    (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
    (CHAT, {"chat_template": "a"}, "chat_template"),
    *((CHAT, {"chat_template_kwargs": {key: "a"}}, key) for key in ("chat_template", "tokenize", "eos_token", "self")),
]


@pytest.mark.parametrize(("route", "body", "named"), BAD, ids=[named for *_, named in BAD])
def test_a_bad_request_is_named_and_starts_nothing(http, submitted, route, body, named):
    response = http.post(route, content=body if isinstance(body, bytes) else json.dumps(VALID[route] | body))
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]
    assert not submitted


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_past_the_limit(http, chunked):
    body = b'{"text": "' + b"a" * MAX_BYTES + b'"}'
    response = http.post(GENERATE, content=iter([body]) if chunked else body)
    assert response.status_code == 413
    assert str(MAX_BYTES) in response.json()["error"]["message"]


def test_tokenising_does_not_hold_up_other_requests(http, engine, monkeypatch):
    entered, release, prepare = threading.Event(), threading.Event(), engine.prepare

    def slow(prompt, *args):
        if prompt == "slow":
            entered.set()
            assert release.wait(120)
        return prepare(prompt, *args)

    monkeypatch.setattr(engine, "prepare", slow)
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
    commit = Request.commit

    def poisoned(request, run, drafts=None):
        commit(request, [FAILED] if request.id == "bad" and request.output else run, drafts)

    monkeypatch.setattr(Request, "commit", poisoned)
    response = http.post(GENERATE, json=ENDLESS | {"input_ids": [[5], [5]], "rid": ["good", "bad"]})
    assert response.status_code == 500 and "NaN" in response.json()["error"]["message"]
    *parts, last = events(http, GENERATE, **ENDLESS, rid="bad")
    assert (len(parts[-1]["output_ids"]), last["error"]["code"]) == (1, 500)
    assert post(http, GENERATE, input_ids=CASE["prompt_ids"], sampling_params=GREEDY)["text"] == CASE["text"]
    wait_until(lambda: is_idle(http))


def test_an_engine_failure_is_never_a_normal_finish(http, engine, submitted, monkeypatch):
    """Last in the file, because the engine does not survive it."""

    def fail():
        raise RuntimeError("the device is gone")

    with ThreadPoolExecutor(2) as pool:
        whole, streamed = pool.submit(http.post, GENERATE, json=ENDLESS), pool.submit(events, http, GENERATE, **ENDLESS)
        wait_until(lambda: len(submitted) == 2 and all(request.output for request in submitted))
        monkeypatch.setattr(engine._worker.core, "step", fail)
        *parts, last = streamed.result()
    assert not any(part["meta_info"]["finish_reason"] for part in parts)
    assert "the device is gone" in last["error"]["message"]
    later = http.post(CHAT, json={"messages": MESSAGES, "stream": True})
    for response in (whole.result(), later, http.get("/health"), http.get("/health_generate")):
        assert response.status_code == 503
        assert "the device is gone" in response.json()["error"]["message"]
