"""Penalties, bias, processors, logprobs and grammars under speculation.

The reference is one causal pass over the finished text, with each rule applied position by position in NumPy.
"""

import collections
import functools
import itertools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import kstest

import specjax
from kernels_pallas.accept import gumbel
from specjax import Engine, EngineError, RequestError
from specjax.config.settings import Settings
from specjax.engine.inputs.processor import InputProcessor
from specjax.engine.runner import plan
from specjax.engine.runner.menu import Program
from specjax.noise import Sampling, seed_words
from tests.support.conformance import EOS, LLAMA, QWEN, draft_path, outputs_of, prompts_of
from tests.support.marks import exhaustive, slow

CONTEXT, VOCAB = 128, 768
PROMPTS, OUTPUTS = prompts_of(LLAMA), outputs_of(LLAMA)
COMMON = {"dtype": "float32", "context_length": CONTEXT, "max_running_requests": 4, "chunked_prefill_size": 40}
COMMON |= {"page_size": 4, "max_total_tokens": 140}
EAGLE, CHAIN = {"speculative_draft_model_path": draft_path("eagle3-safeailab")}, {"speculative_num_steps": 3}
TREE = {"speculative_num_steps": 4, "speculative_eagle_topk": 3, "speculative_num_draft_tokens": 10}
QUICK = {"eagle tree": (LLAMA, EAGLE | TREE)}
SLOW = {
    "ragged dspark tree": (QWEN, TREE | {"speculative_draft_model_path": draft_path("dspark-deepspec")}),
    "rejection": (LLAMA, EAGLE | CHAIN | {"speculative_use_rejection_sampling": True, "tp_size": 2, "cp_size": 2}),
    "tuned standalone": (LLAMA, {"speculative_draft_model_path": QWEN}),
    "ngram mesh": (LLAMA, CHAIN | {"speculative_algorithm": "NGRAM", "dp_size": 2, "tp_size": 2}),
    "eagle, split logits": (LLAMA, EAGLE | TREE | {"tp_size": 4}),  # it has no processors, which take whole rows
}


def no_echo(logits, text, length, arguments):
    """Lowers the token that stood `arguments[0]` places back by `arguments[1]`."""
    return logits.at[text[length - arguments[0].astype(int)]].add(-arguments[1])


def spoil(logits, text, length, arguments):
    return jnp.where(length == arguments[0], jnp.nan, logits)


@pytest.fixture(scope="module", params=[*QUICK, *map(exhaustive, SLOW)])
def engine(request):
    model, settings = (QUICK | SLOW)[request.param]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "_buckets", lambda largest, cpu: (largest,))  # fewer programs to compile
        patch.setattr("specjax.drafters.standalone.Standalone.shapes", lambda _: (specjax.Shape.chain(3),))
        if "ragged" in request.param:
            patch.setattr(Program, "whole", lambda batch, shape: Program(batch, shape, budget=17))
        processors = {} if "split logits" in request.param else {"no_echo": no_echo, "spoil": spoil}
        made = Engine(model, logits_processors=processors, **COMMON | settings)
    turns = itertools.count()  # where there is a choice, three speculative rounds and two plain ones
    made._worker.loop.tuner.choose = lambda options, _, **__: options[-(next(turns) % 5 > 2)]
    made.kind = request.param
    assert made._inputs._grammars._tokens, "indexing the vocabulary in service would stall every stream"
    with made:
        yield made


@pytest.fixture
def with_processors(engine):
    if "split logits" in engine.kind:
        pytest.skip("this engine has no processors")


@functools.cache
def reader(model):
    target = specjax.load(model, dtype="float32").target
    return functools.partial(jax.jit(lambda target, text: target.logits(target.read(text).streams[-1])), target)


def raw_logits(engine, text):
    return np.float64(reader(engine.settings.model_path)(np.pad(text, (0, CONTEXT - len(text)))))


def processed_logits(engine, prompt, output, params):
    """What each output token should have been drawn from, before the temperature."""
    rows = raw_logits(engine, prompt + output)[len(prompt) - 1 :][: len(output)]
    for i, row in enumerate(rows):
        for token in set(prompt + output[:i]):
            row[token] *= params.get("repetition_penalty", 1) ** (-1 if row[token] > 0 else 1)
        for token, count in collections.Counter(output[:i]).items():
            row[token] -= params.get("frequency_penalty", 0) * count + params.get("presence_penalty", 0)
        for token, bias in params.get("logit_bias", {}).items():
            row[int(token)] += bias
        if back := params.get("custom_params", {}).get("no_echo"):
            row[(prompt + output[:i])[-back[0]]] -= back[1]
        if i < params.get("min_new_tokens", 0):
            row[[*engine._inputs._end_ids, *params.get("stop_token_ids", ())]] = -np.inf
    return rows


def assert_drawn_from(rows, engine, prompt, output, params):
    """Each token is the best of its row: with the seed's noise, and among those that the filters leave."""
    if temperature := params["temperature"]:
        probs = softmax(rows / temperature, 1)
        ordered = -np.sort(-probs)
        kept = (np.arange(VOCAB) < params.get("top_k", VOCAB)) & (ordered >= params.get("min_p", 0) * ordered[:, :1])
        kept &= ordered.cumsum(1) - ordered < params.get("top_p", 2)
        rows = np.where(probs >= np.where(kept, ordered, 1).min(1, keepdims=True), rows, -np.inf)
        if engine.kind == "rejection":  # which draws other noise
            assert np.isfinite(rows[np.arange(len(output)), output]).all()
            return
        sampling = Sampling(*[None] * 4, seed_words(params["sampling_seed"])[None])
        keys = np.asarray(sampling.keys(len(prompt) + np.arange(CONTEXT)[None]))[0]
        rows = rows + temperature * np.asarray(gumbel(keys[:, :1], keys[:, 1:], np.arange(VOCAB)))[: len(rows)]
    assert rows.argmax(1).tolist() == output


def run_and_check(engine, prompts, params):
    params = [{"temperature": 0, "sampling_seed": i, "max_new_tokens": 40} | own for i, own in enumerate(params)]
    replies = engine.generate(prompts, params)
    for prompt, own, reply in zip(prompts, params, replies, strict=True):
        output = reply["output_ids"]
        assert_drawn_from(processed_logits(engine, prompt, output, own), engine, prompt, output, own)
    return replies


def accepted(replies):
    return sum(reply["meta_info"].get("spec_num_correct_drafts", 0) for reply in replies)


def test_hazard_10_bias_and_filters_reach_drafted_positions(engine):
    params = [{"logit_bias": {str(token): -100 for token in OUTPUTS[0][3:30:4]}}, {"logit_bias": {40: 9.5, 41: 9}}]
    for option in ({"top_k": 3}, {"top_p": 0.8}, {"min_p": 0.1}):
        params += [option | {"temperature": 3, "logit_bias": {OUTPUTS[0][1]: -100}}, option | {"temperature": 3}]
    replies = run_and_check(engine, [PROMPTS[0]] * len(params), [own | {"max_new_tokens": 24} for own in params])
    assert not set(replies[0]["output_ids"]) & set(OUTPUTS[0][3:30:4])
    assert len({tuple(reply["output_ids"]) for reply in replies}) >= 7 and accepted(replies) > 10


@pytest.mark.parametrize("text", ["", slow("a a a a")])
@pytest.mark.usefixtures("with_processors")
def test_hazard_11_each_node_counts_its_own_ancestors(engine, text):
    params = [{"frequency_penalty": value} for value in (0.5, 2, -2)] + [{"presence_penalty": v} for v in (2, -2)]
    params += [{"repetition_penalty": value} for value in (3, 0.5)] + [{"custom_params": {"no_echo": [2, 30]}}]
    params += [{"temperature": 1.5, "frequency_penalty": -1, "presence_penalty": 1, "repetition_penalty": 1.3}]
    before, prompt = engine.stats().preemptions, engine.tokenizer.encode(text) or PROMPTS[4]
    long = {"ignore_eos": True, "max_new_tokens": 48}  # equal texts share pages, so shorter ones might all fit
    replies = run_and_check(engine, [prompt] * 10, [own | long for own in [*params, {}]])
    assert len({tuple(reply["output_ids"]) for reply in replies}) > 4 and accepted(replies) > 10
    assert text or engine.stats().preemptions > before  # hazard 23: four of the longer requests do not fit


@pytest.mark.slow
def test_rejection_sampling_draws_from_the_processed_distribution(engine):
    """A token's place in its row's cumulative distribution is uniform, but not in that of the raw logits."""
    if engine.kind != "rejection":
        pytest.skip("under shared noise, every token is checked")
    params = {"temperature": 1.2, "frequency_penalty": 1, "repetition_penalty": 1.3, "ignore_eos": True}
    replies = run_and_check(engine, PROMPTS * 2, [params] * 2 * len(PROMPTS))

    def fit(params, luck):
        places = []
        for prompt, output in zip(PROMPTS * 2, (reply["output_ids"] for reply in replies), strict=True):
            probs = softmax(processed_logits(engine, prompt, output, params) / 1.2, 1)
            own = probs[np.arange(len(output)), output]
            places += [*((probs * (probs > own[:, None])).sum(1) + own * luck.random(len(own)))]
        return kstest(places, "uniform").pvalue

    assert fit(params, np.random.default_rng(0)) > 0.01 > 1e-4 > fit({}, np.random.default_rng(0))
    assert accepted(replies) > 100


@pytest.mark.usefixtures("with_processors")
def test_a_processor_sees_each_nodes_own_text(engine):
    """Raising the token of two places back makes a cycle, which needs every ancestor in its place."""
    (reply,) = run_and_check(engine, [PROMPTS[0]], [{"custom_params": {"no_echo": [2, -99]}, "ignore_eos": True}])
    assert reply["output_ids"] == PROMPTS[0][-2:] * 20


def test_min_new_tokens_holds_back_every_stop(engine):
    free = engine.generate(PROMPTS[2], {"temperature": 0, "max_new_tokens": 40})["output_ids"]
    params = [{"min_new_tokens": len(free) + more} for more in (-1, 0, 3)]
    params += [{"min_new_tokens": 9, "stop_token_ids": [free[4]]}]
    replies = run_and_check(engine, [PROMPTS[2]] * 4, params)
    assert free[-1] == EOS and replies[0]["output_ids"] == free
    assert all(len(reply["output_ids"]) > own["min_new_tokens"] for reply, own in zip(replies, params, strict=True))
    late = engine.generate(PROMPTS[2], {"temperature": 0, "max_new_tokens": 40, "stop": ",", "min_new_tokens": 8})
    assert late["text"].endswith('", "count": 7')


def assert_entries(meta, side, tokens, rows, top, ids):
    rows = np.maximum(log_softmax(rows, 1), -9999)
    own, tops, asked = (meta.get(f"{side}_{kind}_logprobs") for kind in ("token", "top", "token_ids"))
    assert [entry[1] for entry in own] == tokens and bool(top) == (tops is not None)
    close = functools.partial(pytest.approx, abs=1e-4, rel=1e-4)
    for i, row in enumerate(rows):
        assert own[i][0] == close(row[tokens[i]])
        assert not top or [entry[0] for entry in tops[i]] == close(np.sort(row)[::-1][:top].tolist())
        assert not ids or [entry[1] for entry in asked[i]] == ids
        assert all(
            value == close(row[token]) for value, token, _ in (tops[i] if top else []) + (asked[i] if ids else [])
        )


def test_hazard_14_output_logprobs(engine):
    hot = {"temperature": 1.7, "frequency_penalty": 1, "top_logprobs_num": 20, "token_ids_logprob": [9, 0, VOCAB - 1]}
    params = [{"top_logprobs_num": top} for top in (0, 1, 5)] + [hot, hot | {"original_logprobs": True}]
    params += [{"top_logprobs_num": 2, "stop": "ite", "return_text_in_logprobs": True}]
    params += [{"min_new_tokens": 5, "token_ids_logprob": [EOS]}]
    prompts = [*PROMPTS[:5], PROMPTS[0], PROMPTS[0]]
    replies = run_and_check(engine, prompts, [own | {"return_logprob": True} for own in params])
    for prompt, own, reply in zip(prompts, params, replies, strict=True):
        output, meta, used = reply["output_ids"], reply["meta_info"], {} if "original_logprobs" in own else own
        rows = processed_logits(engine, prompt, output, used) / used.get("temperature", 1)
        assert_entries(meta, "output", output, rows, own.get("top_logprobs_num"), own.get("token_ids_logprob"))
        assert meta["input_token_logprobs"] == [] and json.dumps(reply, allow_nan=False)
    meta = replies[5]["meta_info"]
    assert meta["output_token_logprobs"] == [top[0] for top in meta["output_top_logprobs"]]
    assert "".join(entry[2] for entry in meta["output_token_logprobs"]).startswith(replies[5]["text"] + "ite")
    assert 0 < accepted(replies) < sum(reply["meta_info"]["spec_num_proposed_drafts"] for reply in replies)


@pytest.mark.parametrize("new", [3, slow(0)])
def test_prompt_logprobs_also_on_a_cache_hit(engine, new):
    text, cases = PROMPTS[4] + OUTPUTS[4], [(80, 0), (80, 41), (80, 79), (80, 80), (33, 1), (2, 0), (1, 0)]
    engine.generate(text, {"max_new_tokens": 1})
    params = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [7], "max_new_tokens": new}
    replies = run_and_check(engine, [text[:n] for n, _ in cases], [params | {"logprob_start_len": s} for _, s in cases])
    for (length, start), reply in zip(cases, replies, strict=True):
        meta, first = reply["meta_info"], max(start, 1)
        if not start:
            firsts = [meta[f"input_{kind}_logprobs"].pop(0) for kind in ("token", "top", "token_ids")]
            assert firsts == [[None, text[0], None], None, None]
        assert_entries(meta, "input", text[first:length], raw_logits(engine, text)[first - 1 : length - 1], 2, [7])
        assert len(reply["output_ids"]) == len(meta["output_token_logprobs"]) <= new
    assert [reply["meta_info"]["cached_tokens"] for reply in replies[:2]] == [0, 40]


SCHEMA = {
    "type": "object",
    "properties": {"name": {"enum": ["Ada", "Tove"]}, "total": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "total"],
    "additionalProperties": False,
}
CALL = {"begin": '{"name"', "schema": {"enum": [1, 2]}, "end": "!"}
GRAMMARS = [
    ({"json_schema": SCHEMA}, r'\{\s*"name"\s*:\s*"(Ada|Tove)"\s*,\s*"total"\s*:\s*\d\d?\s*\}'),
    ({"regex": r'\{"name": "[B-Z][a-z]{2,5}", "count": \d\d\}'}, r'\{"name": "[B-Z][a-z]{2,5}", "count": \d\d\}'),
    ({"ebnf": 'root ::= "(" root ")" | "yes" | "no"', "min_new_tokens": 0}, r"\(*(yes|no)\)*"),
]


@pytest.mark.parametrize("temperature", [0, slow(1.3)])
def test_hazard_15_a_grammar_masks_every_node(engine, temperature):
    """The model would write other fields, so some drafts are illegal, and the object closes within a run."""
    params = [own | {"temperature": temperature, "sampling_seed": 5, "max_new_tokens": 100} for own, _ in GRAMMARS]
    *replies, free = engine.generate([PROMPTS[2]] * 4, [*params, {"temperature": 0, "max_new_tokens": 60}])
    assert free["output_ids"] == outputs_of(engine.settings.model_path)[2]
    for (_, pattern), own, reply in zip(GRAMMARS, params, replies, strict=True):
        output, fresh = reply["output_ids"], engine.prepare([1], own).grammar
        assert re.fullmatch(pattern, reply["text"]) and reply["meta_info"]["finish_reason"]["type"] == "stop"
        matcher, rows = fresh._matcher, processed_logits(engine, PROMPTS[2], output, {})
        for row, token in zip(rows, output, strict=True):
            row[np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:VOCAB] == 0] = -np.inf
            matcher.consume_token(token)
        assert_drawn_from(rows, engine, PROMPTS[2], output, own)
    assert accepted(replies) > 3 or "ngram" in engine.kind


def test_one_round_verifies_trees_for_a_penalty_logprobs_a_schema_and_a_plain_request(engine, monkeypatch):
    if "mesh" in engine.kind or engine.kind.startswith("tuned"):
        pytest.skip("its rounds are split over ranks, or are not all trees")
    rounds = []
    outputs = engine._worker.loop._outputs
    count = outputs._count_round

    def note(step, passes, *rest):
        rounds.append([run.verified for run in passes])
        count(step, passes, *rest)

    monkeypatch.setattr(outputs, "_count_round", note)
    options = [{"json_schema": SCHEMA}, {"repetition_penalty": 1.3}, {"return_logprob": True}, {}]
    params = [{"temperature": 0, "max_new_tokens": 16} | own for own in options]
    prompt = PROMPTS[2][-8:]  # short, so that the pool holds all four
    together = engine.generate([prompt] * 4, params)
    assert any(len(drafts) == 4 and min(drafts) > 0 for drafts in rounds)
    assert all(accepted([reply]) for reply in together)
    for own, reply in zip(params, together, strict=True):
        assert reply["output_ids"] == engine.generate(prompt, own)["output_ids"]


def test_text_that_a_grammar_forces_becomes_drafts(engine):
    """No drafter would guess it."""
    if engine.kind == "rejection":
        pytest.skip("a given draft has no probability to test")
    text = "zq!xj?kv;" * 6
    reply = engine.generate(PROMPTS[0], {"regex": re.escape(text), "temperature": 0, "max_new_tokens": 80})
    assert reply["text"] == text
    assert reply["meta_info"]["spec_accept_length"] > (1.5 if engine.kind.startswith("tuned") else 3)


def test_hazard_15_a_grammar_starts_where_the_reasoning_ends(engine):
    free = engine.generate(PROMPTS[4], {"temperature": 0, "max_new_tokens": 14})["output_ids"]
    markers = [engine.tokenizer.decode(free[end - 3 : end]) for end in range(4, 14)]  # at every offset of a run
    params = [{"temperature": 0, "regex": "![a-z]{3}!", "grammar_after": m, "max_new_tokens": 20} for m in markers]
    for end, reply in enumerate(engine.generate([PROMPTS[4]] * len(params), params), 4):
        assert reply["output_ids"][:end] == free[:end]
        assert re.fullmatch("![a-z]{3}!", reply["text"][len(engine.tokenizer.decode(free[:end])) :])


def test_a_structural_tag_and_a_finished_grammar_below_the_minimum_length(engine):
    tagged = {"structural_tag": {"triggers": ['{"'], "structures": [CALL]}, "temperature": 0, "max_new_tokens": 12}
    assert re.match(r'\{"name"[12]!', engine.generate(PROMPTS[2], tagged)["text"])
    short = engine.generate(PROMPTS[2], {"regex": "ab?", "min_new_tokens": 5, "max_new_tokens": 9})
    assert (short["text"], short["meta_info"]["finish_reason"]["type"]) == ("ab", "stop")


def test_hazards_13_and_31_mixed_rows_equal_their_solo_runs_and_compile_nothing(engine):
    """The sampled ones come first, and so are not preempted: that would change what rejection sampling draws."""
    params = [{"temperature": 1.2}, {"temperature": 0.8, "top_k": 5}, {"max_new_tokens": 4}, {"presence_penalty": 1}]
    params += [{"regex": "[a-z ]{12}"}, {}, {"return_logprob": True, "logprob_start_len": 0, "max_new_tokens": 9}]
    params = [{"temperature": 0, "sampling_seed": 1, "max_new_tokens": 20} | own for own in params]
    events = []

    def listen(event, *_, **__):
        events.append(event)

    def figures(reply):
        return reply["output_ids"], reply["meta_info"]["spec_correct_drafts_histogram"]

    jax.monitoring.register_event_duration_secs_listener(listen)
    before = engine.stats()
    mixed = engine._worker.loop.totals.mixed
    engine.generate([PROMPTS[0]] * 2, {"max_new_tokens": 1})
    engine.generate(PROMPTS[:8], {"temperature": 0, "max_new_tokens": 40, "ignore_eos": True})
    assert engine.stats().preemptions > before.preemptions and engine.stats().cached_tokens > before.cached_tokens
    together = [*map(figures, engine.generate(PROMPTS[:7], params))]
    assert engine._worker.loop.totals.mixed > mixed or engine.kind.startswith("ragged")
    alone = [figures(engine.generate(*request)) for request in zip(PROMPTS, params, strict=False)]
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not events
    assert [ids for ids, _ in together] == [ids for ids, _ in alone]
    assert together == alone or engine.kind.startswith(("ragged", "tuned"))


@pytest.mark.slow
@pytest.mark.parametrize("bias", [{}, {"logit_bias": {5: 0}}], ids=["fast", "processing"])
def test_hazard_21_a_hit_changes_neither_text_nor_acceptance(engine, bias):
    """The first 48 tokens end on a page's edge. They repeat, so NGRAM too drafts from what the hit spares."""
    shared, params = (PROMPTS[0] + OUTPUTS[0])[:48], {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True}
    prompts = [shared + tail for tail in (PROMPTS[0], PROMPTS[1], PROMPTS[0])]

    def run(prompt, flush):
        assert not flush or engine.flush_cache(60)
        engine.generate([700] * 44, {"max_new_tokens": 1})  # overwrites the slot's history
        reply = engine.generate(prompt, params | bias)
        return reply["meta_info"]["cached_tokens"], reply["output_ids"], accepted([reply])

    cold, warm = [run(prompt, True) for prompt in prompts], [run(prompt, False) for prompt in prompts[1:]]
    assert not any(cached for cached, *_ in cold) and all(cached >= 48 for cached, *_ in warm)
    compared = slice(1, 2 if engine.kind.startswith("tuned") else 3)
    assert [found[compared] for found in warm] == [found[compared] for found in cold[1:]] and warm[1][2] > 4


def test_processing_costs_no_acceptance(engine):
    """A bias of nothing takes the stage that processes logits."""
    params = {"temperature": 0.9, "sampling_seed": 2, "max_new_tokens": 50}
    if engine.kind == "rejection":  # the first token is drawn in a round, from other noise
        params["temperature"] = 0
    fast, processing = (engine.generate(PROMPTS[0], params | own) for own in ({}, {"logit_bias": {5: 0}}))
    assert fast["output_ids"] == processing["output_ids"]
    assert accepted([fast]) == accepted([processing]) or engine.kind.startswith("tuned")
    assert accepted([processing]) > 0


@pytest.mark.usefixtures("with_processors")
def test_hazard_20_nan_fails_only_its_request(engine):
    params = {"temperature": 0, "max_new_tokens": 30}
    spoilt = params | {"custom_params": {"spoil": len(PROMPTS[0]) + 6}}
    requests = [engine.prepare(PROMPTS[0], own) for own in (spoilt, params)]
    engine.submit(requests[:1], lambda *_: None)
    list(engine._run(requests[1:]))
    assert requests[1].output == outputs_of(engine.settings.model_path)[0][:30]
    assert (requests[0].output, requests[0].finish_reason["status_code"]) == (requests[1].output[:6], 500)
    with pytest.raises(EngineError, match="NaN"):
        engine.generate(PROMPTS[0], spoilt)
    assert engine.failure is None


def test_the_setting_for_raw_logprobs_gives_way_to_a_request(engine):
    settings = Settings(model_path=LLAMA, return_original_logprob=True)
    inputs = InputProcessor(
        settings, engine._plan, tokenizer=engine.tokenizer, config=engine.pair.target.config, end_ids=[], grammars=None
    )
    for asked, raw in ((None, True), (False, False)):
        params = specjax.SamplingParams(max_new_tokens=1, original_logprobs=asked)
        assert inputs.requests([5], params, rid=None, choices=[0])[0].original_logprobs == raw


def edited(tokens):
    """With a replacement, an insertion and a deletion."""
    return [*tokens[:9], 700, *tokens[10:18], 701, 702, 703, *tokens[18:27], *tokens[29:]]


def test_a_prediction_changes_nothing_but_the_number_of_passes(engine, caplog):
    """In a batch that is preempted, and after prefix hits."""
    if engine.kind == "rejection":
        with pytest.raises(RequestError, match=r"prediction is refused.*speculative_use_rejection_sampling"):
            engine.prepare([5, 6], {"max_new_tokens": 9, "prediction": "a"})
        return
    common = {"max_new_tokens": 40, "temperature": 1.5, "sampling_seed": 3, "return_logprob": True}
    options = [
        {"temperature": 0, "ignore_eos": True},
        {"frequency_penalty": 0.8, "repetition_penalty": 1.2, "ignore_eos": True},
        {"regex": "[a-z ]{200}"},
        {"ignore_eos": True},
    ]
    params = [common | own for own in options]
    plains = engine.generate(PROMPTS[:4], params)
    predicted = [own | {"prediction": edited(plain["output_ids"])} for own, plain in zip(params, plains, strict=True)]
    predicted[3] = params[3]  # a neighbour with none
    preemptions = engine.stats().preemptions
    with jax.log_compiles():
        replies = engine.generate(PROMPTS[:4], predicted)
    assert "Compiling" not in caplog.text
    assert engine.stats().preemptions > preemptions or "mesh" in engine.kind
    for reply, plain in zip(replies, plains, strict=True):
        assert reply["output_ids"] == plain["output_ids"] and len(plain["output_ids"]) == 40
        found, wanted = ([row[0] for row in r["meta_info"]["output_token_logprobs"]] for r in (reply, plain))
        np.testing.assert_allclose(found, wanted, atol=1e-3)
    for meta in (reply["meta_info"] for reply in replies[:3]):
        assert meta["accepted_prediction_tokens"] >= 12 and meta["rejected_prediction_tokens"] > 0
    assert "accepted_prediction_tokens" not in replies[3]["meta_info"]


def test_a_special_token_is_a_stop_string_once_the_marker_has_come(engine):
    special = engine.tokenizer.convert_ids_to_tokens(1)
    params = {"temperature": 0, "max_new_tokens": 5, "ignore_eos": True, "logit_bias": {1: 100}, "stop": special}
    at_once, later = engine.generate([PROMPTS[0]] * 2, [params, params | {"stop_after": special * 2}])
    assert (at_once["output_ids"], later["output_ids"], later["text"]) == ([1], [1, 1, 1], "")
    assert at_once["meta_info"]["finish_reason"] == {"type": "stop", "matched": special}


def test_choices_streamed_parts_and_aborts(engine):
    params = {"n": 3, "temperature": 2, "sampling_seed": 4, "max_new_tokens": 20, "ignore_eos": True}
    outputs = [reply["output_ids"] for reply in engine.generate(PROMPTS[:2], params)]
    assert len(outputs) == 6 and len(set(map(tuple, outputs[:3]))) == 3
    assert engine.generate(PROMPTS[1], params | {"n": 1})["output_ids"] == outputs[3]

    parts = list(engine.stream(PROMPTS[0], {"temperature": 0, "max_new_tokens": 80, "return_logprob": True}))
    own = [len(part["output_ids"]) - part["meta_info"]["spec_accepted_drafts"] for part in parts]
    assert set(own[:-1]) == {1} and len(parts) < parts[-1]["meta_info"]["completion_tokens"]
    assert all(len(part["meta_info"]["output_token_logprobs"]) == len(part["output_ids"]) for part in parts)

    long = {"max_new_tokens": 100, "ignore_eos": True, "n": 2}
    requests = [r for name in "abc" for r in engine.prepare_all(PROMPTS[0], long, rid=name)]

    def abort(_, part):
        engine.abort_request("a", abort_all=part["meta_info"]["completion_tokens"] > 30)

    engine.submit(requests, abort)
    assert engine.flush_cache(timeout=600)
    assert {request.finish_reason["type"] for request in requests} == {"abort"}
    assert max(len(r.output) for r in requests[:2]) < 30 < max(len(r.output) for r in requests[2:])
    assert engine.stats().free_pages == engine.stats().total_pages  # hazard 24


@pytest.mark.parametrize(
    "params, message",
    [
        ({"logit_bias": {VOCAB: 1}}, "logit_bias holds 768"),
        ({"logit_bias": {"x": 1}}, "logit_bias holds 'x'"),
        ({"logit_bias": {1: 101}}, "a value of logit_bias must be"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
        ({"min_new_tokens": 10}, "min_new_tokens 10 is above"),
        ({"min_new_tokens": 1, "stop_token_ids": [*range(70)]}, "at most 64 stop_token_ids"),
        ({"return_logprob": True, "logprob_start_len": 3}, "past the prompt"),
        ({"top_logprobs_num": 21}, "top_logprobs_num must be"),
        ({"custom_params": {"os.system": 1}}, "none of the engine's logits_processors"),
        ({"custom_params": {"spoil": "x"}}, "must be a number"),
        ({"regex": "a", "ebnf": "b"}, "only one of regex and ebnf"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos cannot go with regex"),
        ({"regex": "a" * 300_000}, "at most 262144 bytes"),
        ({"json_schema": {"type": "nothing"}}, "json_schema is invalid"),
        ({"n": 129}, "n must be"),
        ({"prediction": {"content": "a"}}, "prediction must be text or a list"),
        ({"prediction": "a" * (2**20 + 1)}, "at most 1048576"),
        ({"prediction": "\ud800"}, "prediction is not valid Unicode"),
        ({"prediction": [VOCAB]}, "prediction (holds 768|is refused)"),
        ({"priority": 0.5}, "priority must be an integer"),
        ({"cache_salt": ""}, "cache_salt must be text"),
        ({"stop_after": ["a"]}, "stop_after must be text"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_option_is_refused_by_name(engine, params, message):
    with pytest.raises(RequestError, match=message):
        engine.prepare([5, 6], {"max_new_tokens": 9} | params)
