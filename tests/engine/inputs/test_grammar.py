"""Masks for trees of drafts, against a fresh matcher for each node. No device."""

import functools
import json
import random
import sys

import llguidance
import numpy as np
import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from specjax import RequestError, SamplingParams
from specjax.engine.inputs.grammar import Grammars
from specjax.engine.inputs.reply_tag import ReplyTag
from tests.support.conformance import EOS, LLAMA
from tests.support.model_replies import allows
from tests.support.scripted_engine import tiny_tokenizer

VOCAB = 768
TOKENIZER = PreTrainedTokenizerFast(tokenizer_file=f"{LLAMA}/tokenizer.json")
GRAMMARS = Grammars(TOKENIZER, VOCAB, [EOS])
BUDGET = {"max_reasoning_tokens": 2, "reasoning_ends": ["?!"], "reasoning_closing": " so?!"}


def compiled(**params):
    return GRAMMARS.compile(SamplingParams(**params))


def masks(grammar, tokens=(0,), parents=(0,)):
    allowed = grammar.masks(tokens, parents)
    return [np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist() for row in allowed]


@pytest.mark.parametrize(
    "params",
    [
        {"json_schema": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3}},
        {"regex": "(ab|世){1,4}"},
        {"ebnf": 'start: "(" start ")" | <|mask|>'},
        {"regex": "[0-9]{3}", "grammar_after": "e"},
        {"structural_tag": ReplyTag(any_of=[{"regex": "(ab){1,9}"}, {"regex": "[a-c]{3}!"}]).write()},
        {"structural_tag": ReplyTag(any_of=[{"regex": "[0-9]{9}"}], **BUDGET).write(), "grammar_after": "?!"},
    ],
    ids=lambda params: str(params)[:70],
)
def test_hazard_15_a_nodes_mask_is_that_of_its_own_path(params):
    luck, start = random.Random(0), compiled(**params)

    def after(path):
        fresh = start.copy()
        for token in path:
            fresh.advance(token)
        return masks(fresh)[0]

    grammar, output = start.copy(), []
    while output[-1:] != [EOS] and len(output) < 30:
        tokens, parents, paths = [0], [0], [output]
        for _ in range(9):
            parents.append(luck.randrange(len(paths)))
            above = paths[parents[-1]]
            legal = [] if above is None else after(above)
            tokens.append(luck.choice(legal) if legal and luck.random() < 0.8 else luck.randrange(VOCAB))
            paths.append([*above, tokens[-1]] if tokens[-1] in legal and tokens[-1] != EOS else None)
        for path, mask in zip(paths, masks(grammar, tokens, parents), strict=True):
            assert path is None or mask == after(path)
        output.append(luck.choice(after(output)))
        grammar.advance(output[-1])
    assert not grammar.error


def test_what_is_forced_after_a_trees_best_legal_path():
    grammar = compiled(regex="[ab]{2}zq!xj[0-9]")
    a, b, one = TOKENIZER.convert_tokens_to_ids(["a", "b", "1"])

    def after(tokens, parents, most=16):
        allowed = grammar.masks(tokens, parents)
        return TOKENIZER.decode(grammar.forced_after_drafts(tokens, parents, allowed, most))

    before = masks(grammar)
    assert after([0, one, b, a, a, one], [0, 0, 0, 0, 2, 4]) == "bazq!xj"
    assert after([0, a, b], [0, 0, 1], most=3) == "abz"
    assert after([0, a, one], [0, 0, 1]) == ""
    assert masks(grammar) == before and grammar.forced(16) == []


def test_a_forced_text_may_be_longer_than_what_is_tokenised_at_once():
    grammar, output = compiled(regex="then 世{1500}"), []  # the cut falls inside a character
    for _ in range(12):
        output.append(masks(grammar)[0][-1])
        grammar.advance(output[-1])
    assert not grammar.error and TOKENIZER.decode(output).startswith("then 世世")


def test_a_marker_may_be_a_special_token_and_json_may_follow_it_after_blank_lines():
    grammar = compiled(json_schema={"const": 1}, grammar_after="<|mask|>")
    for token in TOKENIZER.encode("so<|mask|>"):
        assert set(masks(grammar)[0]) == set(range(VOCAB)) - {EOS}  # the output may not end without its JSON
        grammar.advance(token)
    for token in TOKENIZER.encode("\n\n1"):
        assert token in masks(grammar)[0] and EOS not in masks(grammar)[0]
        grammar.advance(token)
    assert masks(grammar) == [[EOS]]


@pytest.mark.parametrize(
    "params",
    [
        {"regex": "("},
        {"regex": "(" * 50_000},
        {"regex": "\ud800"},
        {"json_schema": "{"},
        {"json_schema": "[]"},
        {"json_schema": "[" * 100_000},
        {"json_schema": {"$ref": "#/missing"}},
        {"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"ebnf": "start: start"},
        {"ebnf": "start: R0\n" + "".join(f'R{i}: R{i + 1} "b"?\n' for i in range(9000)) + 'R9000: "a"'},
        {"ebnf": "root ::= missing"},
        {"ebnf": 'start: x "c"\nx[stop="b"]: /a*/'},  # it could not take a draft back
        {"structural_tag": {"format": {}}},
        {"structural_tag": {"type": "reply", "budget": 1}},
        {"structural_tag": {"type": "reply", "any_of": ["a"]}},
        {"structural_tag": {"type": "reply", "any_of": [{"regex": "a"}] * 9}},
        {"structural_tag": {"type": "reply", "max_reasoning_tokens": 1}},
        {"structural_tag": {"type": "reply", **BUDGET, "max_reasoning_tokens": "1"}},
        {"structural_tag": {"triggers": ["x"], "structures": [{"begin": "y", "schema": {}, "end": ""}]}},
    ],
    ids=lambda params: ascii(params)[:40],
)
def test_hazard_15_a_grammar_that_cannot_be_used_is_refused(params):
    with pytest.raises(RequestError, match=f"{next(iter(params))} is invalid: .") as caught:
        compiled(**params)
    assert len(str(caught.value)) < 600


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    links = {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"}, {"type": "null"}]} for i in range(3000)}
    schema = json.dumps({"$ref": "#/$defs/0", "$defs": links | {"3000": {}}})
    assert masks(compiled(json_schema=schema)) == masks(compiled(regex="null"))


def test_a_tokenizer_that_llguidance_cannot_read_is_named():
    words = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a")))
    with pytest.raises(RequestError, match="regex cannot be used with this model's tokenizer"):
        Grammars(words, 2, [1]).compile(SamplingParams(regex="a"))


def test_without_llguidance_a_grammar_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(RequestError, match="regex needs the llguidance package"):
        compiled(regex="a")


SEVEN = "\N{ARABIC-INDIC DIGIT SEVEN}"
MARKERS = ["</think>", "<tool_call>", "</tool_call>"]
CALL = {"begin": "<tool_call>", "schema": {"const": 1}, "end": "</tool_call>"}


@functools.cache
def with_markers(special):
    tokenizer = tiny_tokenizer(MARKERS, special=special)
    return tokenizer, Grammars(tokenizer, VOCAB, [EOS])


@pytest.mark.parametrize(
    ("params", "text"),
    [
        ({"regex": "[a-z]{3}</think>(yes|no)"}, "the</think>no"),
        ({"regex": "</think>."}, "</think>a"),
        ({"ebnf": 'root ::= "a</think>" [ab]'}, "a</think>b"),
        ({"ebnf": "start: /[a-z]*/ </think> /[0-9]/"}, "so</think>1"),
        ({"json_schema": {"const": "</think>"}}, '"</think>"'),
        ({"json_schema": {"type": "string"}}, '"a</think>"'),
        ({"structural_tag": {"triggers": ["<tool_call>"], "structures": [CALL]}}, "a</think><tool_call>1</tool_call>"),
    ],
    ids=range(7),
)
def test_any_grammar_may_spell_an_added_token(params, text):
    tokenizer, grammars = with_markers(special=False)
    grammar = grammars.compile(SamplingParams(**params))
    tokens = tokenizer.encode(text)
    chain = masks(grammar, [0, *tokens], [0, *range(len(tokens))])
    assert all(token in mask for token, mask in zip([*tokens, EOS], chain, strict=True))
    assert allows(grammar, tokens)


def test_a_special_token_is_spelt_out_as_it_would_not_be_in_the_text():
    tokenizer, grammars = with_markers(special=True)
    grammar = grammars.compile(SamplingParams(regex="a</think>b"))
    output = []
    while masks(grammar) != [[EOS]]:
        output.append(masks(grammar)[0][0])
        grammar.advance(output[-1])
    assert tokenizer.decode(output, skip_special_tokens=True) == "a</think>b"


@pytest.mark.parametrize(
    ("regex", "ours", "other"), [(r"\d", "7", SEVEN), (r"[\w/]", "/", "é"), (r"\D\W", SEVEN + "é", "7é")]
)
def test_digits_and_word_characters_are_ascii(regex, ours, other):
    assert allows(compiled(regex=regex), TOKENIZER.encode(ours))
    assert not allows(compiled(regex=regex), TOKENIZER.encode(other))


@pytest.mark.parametrize("drafts", [1, 4])
def test_only_the_accepted_path_can_fail_a_grammar(monkeypatch, drafts):
    """After "x!", the mask costs more than is allowed here."""
    monkeypatch.setattr(llguidance, "LLParserLimits", functools.partial(llguidance.LLParserLimits, step_max_items=100))
    x, y = (TOKENIZER.convert_tokens_to_ids(letter) for letter in "xy")
    grammar = compiled(ebnf='start: "y"* ("x" /[!?]/ costly)?\ncostly: costly costly | /[a-m]/ | /[n-z]/ | " "')
    plain = grammar.copy()
    mark = TOKENIZER.convert_tokens_to_ids("!")
    for token in (y, y, x):
        # The costly path, and beside it one that is harmless.
        tokens = [0, *[x, mark, y, y][:drafts], mark, y, y]
        rows = masks(grammar, tokens, [0, *range(drafts + 1), 0, drafts + 2])
        assert not grammar.error and rows[0] == rows[-1] == masks(plain)[0]
        grammar.advance(token)
        plain.advance(token)
    assert not grammar.error
    grammar.advance(mark)
    plain.advance(mark)
    assert grammar.error == plain.error and "Too many items" in plain.error
    assert EOS not in masks(grammar)[0]


@pytest.mark.parametrize("seed", [1, 3])
def test_a_grammar_outgrows_its_lexer_at_the_same_token_with_or_without_drafts(seed):
    def output_until_it_fails(drafts):
        luck = random.Random(seed)
        drafter = random.Random(0)
        grammar = compiled(ebnf=r"start: /(\w{1,15}\W{0,3}){1,50}/")
        sibling = grammar.copy()
        output = []
        while not grammar.error:
            legal = [token for token in masks(grammar)[0] if token != EOS]
            masks(grammar, [0, *drafter.choices(legal, k=drafts)], [0, *range(drafts)])
            output.append(luck.choice(legal))
            grammar.advance(output[-1])
        assert "lexer error" in grammar.error
        assert allows(sibling, TOKENIZER.encode("a"))
        return output

    assert output_until_it_fails(drafts=4) == output_until_it_fails(drafts=0)
