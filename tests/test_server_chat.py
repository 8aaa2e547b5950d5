"""Tools and reasoning through the openai package, from a scripted model, and the grammars that force calls."""

import contextlib
import json
import random
from types import SimpleNamespace

import jsonschema
import llguidance
import llguidance.hf
import numpy as np
import openai
import pytest
import tokenizers

from specjax.server import formats
from specjax.server.conversation import chat_prompt
from specjax.server.reply_parser import ReplyParser
from specjax.server.schemas import Conversation, Function, Message
from specjax.server.tokens import Vocabulary
from specjax.server.tool_grammar import tool_grammar
from tests.scripted_engine import ScriptedEngine, tiny_tokenizer
from tests.serving import openai_client, serving

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call>{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
    "{{ '<think></think>' if enable_thinking is false else opening }}"
)
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Paris", "東京"]}},
}
WEATHER = {"name": "weather", "parameters": PARAMETERS}
REQUEST = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
TOOLS = [{"type": "function", "function": WEATHER}]
FORMATS = [formats.QWEN, formats.LLAMA, formats.DEEPSEEK_V3, formats.DEEPSEEK_V31]


@contextlib.contextmanager
def chatting(**settings):
    engine = ScriptedEngine(tiny_tokenizer(["<think>", "</think>", "<tool_call>", "</tool_call>"], special=True))
    engine.tokenizer.chat_template = TEMPLATE
    with serving(engine, **settings) as http, openai_client(http) as client:
        yield engine, client.chat.completions


@pytest.fixture(scope="module")
def qwen():
    with chatting(reasoning_parser="qwen3") as both:
        yield both


def test_a_run_holds_the_last_thought_its_end_and_the_start_of_a_call(qwen):
    engine, chat = qwen
    call = '\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
    engine.runs = ["<think>\nAsk", f" twice.</think>\n\n<tool_call>{call[:45]}", f"{call[45:]}\n<tool_call>{call}"]
    whole = chat.create(**REQUEST, tools=TOOLS, n=2).choices
    engine.hold = True
    with chat.stream(**REQUEST, tools=[{"type": "function", "function": WEATHER | {"strict": True}}]) as stream:
        for event in stream:
            if event.type == "tool_calls.function.arguments.delta":  # which comes before the call has ended
                engine.hold = False
                engine.finish()
        streamed = stream.get_final_completion().choices
    for choice in (*whole, *streamed):
        message = choice.message
        assert (message.reasoning_content, message.reasoning, message.content) == ("Ask twice.", "Ask twice.", None)
        assert [(c.function.name, c.function.arguments) for c in message.tool_calls] == [
            ("weather", '{"city": "Paris"}')
        ] * 2
        assert choice.finish_reason == "tool_calls" and len({c.id for c in message.tool_calls}) == 2

        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sun"}
        chat.create(model="m", messages=[message.model_dump(), result], tools=TOOLS)
        history = "[assistant]" + '<tool_call>{"city": "Paris"}' * 2 + "[tool]Sun"
        assert engine.tokenizer.decode(engine.requests[-1].prompt) == json.dumps(TOOLS, ensure_ascii=False) + history


def test_tool_choice_none_leaves_a_call_as_text(qwen):
    engine, chat = qwen
    engine.runs = ['<tool_call>{"name": "weather", "arguments": {}}']
    (choice,) = chat.create(**REQUEST, tools=TOOLS, tool_choice="none").choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (engine.runs[0], None, "stop")


@pytest.mark.parametrize(
    ("variables", "constrained", "thinks"),
    [
        ({}, False, False),
        ({"opening": "<think>\n"}, False, True),
        ({}, True, True),
        ({"enable_thinking": False}, True, False),
    ],
)
def test_the_prompt_says_whether_a_reply_starts_as_reasoning(qwen, variables, constrained, thinks):
    engine, chat = qwen
    engine.runs = ["a</think>{}"]
    form = {"type": "json_object" if constrained else "text"}
    reply = chat.create(**REQUEST, tools=TOOLS, response_format=form, extra_body={"chat_template_kwargs": variables})
    assert reply.choices[0].message.content == ("{}" if thinks else "a</think>{}")
    assert engine.requests[-1].params.grammar_after == ("</think>" if constrained and thinks else None)


def test_deepseek_reasons_unasked_and_takes_arguments_as_text():
    with chatting(reasoning_parser="deepseek-r1", tool_call_parser="deepseekv31") as (engine, chat):
        engine.tokenizer.chat_template = "{{ messages[0].tool_calls[0].function['arguments'] + '!' }}{# tools #}"
        form = formats.DEEPSEEK_V31
        engine.runs = ["Hm.</think>", form.first + form.head % "weather" + "{}" + form.tail + form.last]
        history = [{"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": "{ }"}}]}]
        message = chat.create(model="m", messages=history, tools=TOOLS).choices[0].message
    assert (message.reasoning_content, message.tool_calls[0].function.name) == ("Hm.", "weather")
    assert engine.tokenizer.decode(engine.requests[0].prompt) == "{ }!"


@pytest.mark.parametrize(
    "condition", ["message.role == 'assistant' and message['content'] is none", "'a' not in message.content"]
)
@pytest.mark.parametrize("content", [None, ""])
def test_a_call_without_text_has_the_content_that_its_template_needs(condition, content):
    engine = ScriptedEngine()
    engine.tokenizer.chat_template = (
        f"{{% for message in messages if {condition} %}}{{{{ message.tool_calls[0].function.name }}}}{{% endfor %}}"
    )
    message = Message(role="assistant", content=content, tool_calls=[{"function": {"name": "f", "arguments": "{}"}}])
    assert engine.tokenizer.decode(chat_prompt(engine, [message], Conversation())) == "f"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, "not among the tools"),
        ({"tool_choice": "required", "response_format": {"type": "json_object"}}, "no other format"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, r"tools\[0\].function.name"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]}, "JSON"),
    ],
)
def test_a_bad_use_of_tools_is_named(qwen, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        qwen[1].create(**REQUEST | {"tools": TOOLS} | fields)


@pytest.mark.parametrize("as_tokens", [False, True])
@pytest.mark.parametrize("form", FORMATS, ids=range(4))
def test_the_grammar_allows_just_the_calls_that_the_parser_reads(form, as_tokens):
    tokenizer = tiny_tokenizer(form.markers if as_tokens else ())
    guide, rng = llguidance.hf.from_tokenizer(tokenizer), random.Random(0)
    functions = [Function(**WEATHER, strict=True), Function(name="time")]

    def matcher(**options):
        return llguidance.LLMatcher(guide, tool_grammar(form, functions, Vocabulary(tokenizer), **options), log_level=0)

    def allows(text, **options):
        state = matcher(**options)
        return state.consume_tokens(tokenizer.encode(text)) and state.is_accepting()

    for _ in range(10):
        state, ids = matcher(forced=True, several=True), []
        while not state.is_stopped():
            ids.append(int(rng.choice(np.flatnonzero(np.frombuffer(state.compute_logit_bias(), np.uint8)))))
            assert state.consume_token(ids[-1])
        delta = ReplyParser(None, form, ("weather", "time")).feed(tokenizer.decode(ids, skip_special_tokens=True), True)
        assert delta.calls and not delta.content
        for call in delta.calls:
            jsonschema.validate(json.loads(call.arguments), PARAMETERS if call.name == "weather" else {"const": {}})

    good, bad = (form.head % "weather" + f'{{"city": "{city}"}}' + form.tail for city in ("東京", "Rome"))
    one, two, wrong = (form.first + calls + form.last for calls in (good, good + form.between + good, bad))
    lead = "Wait. " + (form.opens[0] if form.bare else "")
    texts = (one, two, wrong, "Just <text>.", lead + one, lead + wrong)
    assert [allows(text, forced=True, several=False) for text in texts] == [True, False, False, False, False, False]
    assert allows(f"\n\n{one}", forced=True, several=False) and allows(f"\n\n{one}", forced=False, several=False)
    assert [allows(text, forced=False, several=True) for text in texts] == [True, True, False, True, True, False]


def test_the_bytes_of_a_sentencepiece_vocabulary():
    model = tokenizers.models.BPE({"\u2581é": 0, "<0xE4>": 1}, [], byte_fallback=True)
    vocabulary = Vocabulary(SimpleNamespace(backend_tokenizer=tokenizers.Tokenizer(model)))
    assert [vocabulary.text_of(token) for token in range(3)] == [" é", r"bytes:\xe4", ""]
