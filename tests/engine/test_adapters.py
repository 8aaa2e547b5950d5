"""An engine with two LoRA adapters and a drafter, against the models that PEFT merges them into."""

import pytest

from specjax import Engine, RequestError
from specjax.engine.runner import plan
from specjax.engine.runner.jobs import Adapted
from tests.support.adapters import NEW_TOKENS, both_adapters, reference
from tests.support.conformance import QWEN, draft_path, outputs_of, prompts_of, target_of
from tests.support.families import TREE
from tests.support.marks import exhaustive
from tests.support.serving import CHAT, COMPLETIONS, GENERATE, MESSAGES, RESPONSES, post, refusal, serving
from tests.support.staggered import one_after_another

pytestmark = pytest.mark.slow

DRAFT = "eagle3-deepspec"
PROMPT = prompts_of(QWEN)[0]
NAMES = ["all", None, "some"]
PARAMS = [{"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True, "lora_path": name} for name in NAMES]
WANTED = [
    reference()[f"tiny-qwen3/{name}/ids"].tolist() if name else outputs_of(QWEN)[0][:NEW_TOKENS] for name in NAMES
]


def start(folder, **settings):
    sizes = {"max_running_requests": 3, "chunked_prefill_size": 32, "page_size": 4, "context_length": 128}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "_buckets", lambda largest, cpu: (largest,))  # fewer programs to compile
        return Engine(QWEN, dtype="float32", lora_paths=both_adapters("tiny-qwen3", folder), **sizes | settings)


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    assert target_of(DRAFT) == QWEN
    draft = {"speculative_draft_model_path": draft_path(DRAFT), **TREE}
    engine = start(tmp_path_factory.mktemp("adapters"), disable_logit_features=True, **draft)
    with serving(engine, served_model_name="base", lora_paths=engine.settings.lora_paths) as http:
        yield http


def check_batches(engine):
    """Returns the replies of the batch that starts together."""
    assert len({tuple(ids) for ids in WANTED}) == 3
    assert engine.flush_cache(60)
    replies = engine.generate([PROMPT] * 3, PARAMS)
    assert [reply["output_ids"] for reply in replies] == WANTED
    assert engine.flush_cache(60)
    mixed = engine._worker.loop.totals.mixed
    outputs, _ = one_after_another(engine, [PROMPT] * 3, PARAMS)
    assert outputs == WANTED and engine._worker.loop.totals.mixed > mixed
    return replies


def test_two_adapters_and_none_share_batches_and_mixed_steps_under_a_tree(http):
    assert all(reply["meta_info"]["spec_accept_length"] > 1.1 for reply in check_batches(http.engine))


@pytest.mark.parametrize(
    "settings",
    [
        exhaustive({}),
        exhaustive({"tp_size": 2, "dp_size": 2, "speculative_draft_model_path": draft_path(DRAFT), **TREE}),
    ],
    ids=["plain", "mesh"],
)
def test_so_they_do_plainly_and_on_a_mesh(settings, tmp_path):
    with start(tmp_path, **settings) as engine:
        check_batches(engine)
        scored = [own | {"return_logprob": True, "logprob_start_len": 0} for own in PARAMS]
        replies = engine.generate([PROMPT] * 3, scored)
        assert [reply["output_ids"] for reply in replies] == WANTED
        assert len({reply["meta_info"]["input_token_logprobs"][-1][0] for reply in replies}) == 3


@pytest.mark.exhaustive
def test_a_lone_request_has_its_adapter_in_a_fused_round(tmp_path):
    with start(tmp_path, max_running_requests=1, disable_logit_features=True) as engine:
        assert [engine.generate(PROMPT, own)["output_ids"] for own in PARAMS] == WANTED
        engine.update_weights(QWEN)  # which leaves the adapters as they are
        assert engine.generate(PROMPT, PARAMS[0])["output_ids"] == WANTED[0]


def test_the_prefix_cache_tells_adapters_apart(http):
    assert http.engine.flush_cache(60)
    replies = [http.engine.generate(PROMPT, own) for own in PARAMS * 2]
    assert [reply["output_ids"] for reply in replies] == WANTED * 2
    assert [reply["meta_info"]["cached_tokens"] > 0 for reply in replies] == [False] * 3 + [True] * 3


def test_requests_with_no_adapter_run_programs_that_read_none(http, monkeypatch):
    device = http.engine._worker.loop.runner.device
    launched = set()
    launch = device.launch
    monkeypatch.setattr(device, "launch", lambda key, *inputs: launched.add(key) or launch(key, *inputs))
    http.engine.generate([PROMPT] * 2, PARAMS[1])
    twins = [key for key in launched if Adapted(key) in device.programs]
    assert len(twins) >= 2 and not any(isinstance(key, Adapted) for key in launched)
    for key in twins:
        assert "spri" in device.programs[Adapted(key)].as_text() and "spri" not in device.programs[key].as_text()
    with pytest.raises(RequestError, match=r"'other' is none of the loaded adapters \(all, some\)"):
        http.engine.generate(PROMPT, PARAMS[0] | {"lora_path": "other"})


def test_a_client_names_an_adapter_as_it_would_to_either_peer(http):
    greedy = {"temperature": 0, "ignore_eos": True}
    params = greedy | {"max_new_tokens": NEW_TOKENS}
    replies = post(http, GENERATE, input_ids=[PROMPT] * 3, sampling_params=params, lora_path=NAMES)
    assert [reply["output_ids"] for reply in replies] == WANTED

    body = greedy | {"prompt": PROMPT, "max_tokens": NEW_TOKENS, "return_token_ids": True}
    for fields, index in (({"model": "all"}, 0), ({"model": "base"}, 1), ({"model": "base:some"}, 2)):
        reply = post(http, COMPLETIONS, **body, **fields)
        assert (reply["model"], reply["choices"][0]["token_ids"]) == (NAMES[index] or "base", WANTED[index])
    assert post(http, COMPLETIONS, **body, lora_path="some")["choices"][0]["token_ids"] == WANTED[2]
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    for route, fields in ((CHAT, chat), (MESSAGES, chat), (RESPONSES, {"input": "Hi", "max_output_tokens": 16})):
        assert post(http, route, model="some", **fields)["model"] == "some"

    assert "'al' is not served; base, all, some are" in refusal(http, COMPLETIONS, **body, model="al")
    assert "different adapters" in refusal(http, COMPLETIONS, **body, model="all", lora_path="some")
    listed = [(entry["id"], entry.get("parent")) for entry in http.get("/v1/models").json()["data"]]
    assert listed == [("base", None), ("all", "base"), ("some", "base")]
