"""The tools and calls in a file of prompts reach the chat template, in the benchmarks and in training."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from specjax.engine.inputs import prompt_ids as module
from specjax.engine.inputs.prompt_ids import prompt_ids
from specjax.prompts import read_prompts
from specjax.training.data import read_data
from specjax.training.files import digest
from tests.support.scripted_engine import tiny_tokenizer

TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{% for m in messages %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}({{ call.id }} ARGUMENTS){% endfor %}{{ m.tool_call_id }};{% endfor %}"
)
WITH_TOOLS = '[save]Go;(c {"city": "Oslo"});okc;Thanks;'


@pytest.fixture
def data(tmp_path):
    call = {"id": "c", "type": "function", "function": {"name": "save", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "ok"},
        {"role": "user", "content": "Thanks"},
    ]
    record = {"tools": [{"type": "function", "function": {"name": "save"}}], "messages": messages}
    (tmp_path / "agent.jsonl").write_text(json.dumps(record))
    return tmp_path / "agent.jsonl"


def tokenizer_with(arguments="{{ call.function.arguments | tojson }}"):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE.replace("ARGUMENTS", arguments)
    return tokenizer


@pytest.mark.parametrize(
    "arguments", ["{{ call.function.arguments | tojson }}", "{{ call.function['arguments'] + '' }}"]
)
def test_tools_and_calls_reach_the_template(data, arguments):
    tokenizer = tokenizer_with(arguments)
    assert tokenizer.decode(prompt_ids(tokenizer, read_prompts(data)[0])) == WITH_TOOLS


def test_a_template_that_shows_neither_is_named(data, monkeypatch):
    unshown = []
    monkeypatch.setattr(module, "_warn_once", unshown.append)
    prompt_ids(tiny_tokenizer(), read_prompts(data)[0])
    assert unshown == ["tools", "tool_calls"]


@pytest.mark.parametrize("text", [WITH_TOOLS, "Go;;ok;Thanks;"], ids=["now", "release 0.1.0"])
def test_a_stored_run_goes_on_with_the_prompts_that_it_began_with(data, tmp_path, text):
    tokenizer = tokenizer_with()
    settings = SimpleNamespace(data=data, output=tmp_path, max_length=99, held_out=0, seed=0, given_answers=False)
    target = SimpleNamespace(
        tokenizer=tokenizer, config=SimpleNamespace(vocab_size=len(tokenizer)), writes_answers=True
    )

    def training_prompt():
        (conversation,), _ = read_data(settings, target)
        return tokenizer.decode(conversation.tokens)

    assert training_prompt() == WITH_TOOLS
    stored = digest([np.asarray(tokenizer.encode(text), np.int32).tobytes()])
    (tmp_path / "run.json").write_text(json.dumps({"version": 1, "run": {"data": stored}}))
    assert training_prompt() == text
