"""Records of a run: token ids, given answers, and which of them are held out."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from specjax import ConfigError
from specjax.training.data import read_data
from specjax.training.settings import TrainSettings
from specjax.weights.tokenizer import read_tokenizer
from tests.support.conformance import CONFORMANCE

TOKENIZER = read_tokenizer(CONFORMANCE / "targets" / "tiny-qwen3")
TARGET = SimpleNamespace(tokenizer=TOKENIZER, config=SimpleNamespace(vocab_size=768), writes_answers=True)
USER, ASSISTANT = {"role": "user", "content": "Sort: fox."}, {"role": "assistant", "content": "The fox."}


def split_of(records, **options):
    options = {"data": "data", "output": "-", "held_out": 0, "max_length": 64, "anchors": 1} | options
    return read_data(TrainSettings(model_path="-", method="EAGLE3", **options), TARGET, records)


def one(record, **options):
    (conversation,) = split_of([record], **options).training
    return conversation


@pytest.mark.parametrize(
    "record",
    [
        {"input_ids": [5, 6], "output_ids": [7, 8, 9]},
        {"input_ids": np.array([5, 6]), "output_ids": np.array([7, 8, 9], np.uint16), "labels": None},
        {"input_ids": [5, 6, 7, 8, 9], "loss_mask": [0, 0, 1, 1, 1]},
        {"input_ids": [5, 6, 7, 8, 9, 4], "loss_mask": [0.0, 0.0, 1.0, 1.0, 1.0, 0.0]},
        {"input_ids": [5, 6, 7, 8, 9], "labels": [-100, -100, 7, 8, 9]},
        {
            "input_ids": [0, 5, 6, 7, 8, 9, 0],
            "attention_mask": [0, 1, 1, 1, 1, 1, 0],
            "loss_mask": [False] * 3 + [True] * 4,
        },
    ],
)
def test_every_way_to_give_ids(record):
    conversation = one(record)
    assert (conversation.tokens.tolist(), conversation.following.tolist()) == ([5, 6, 7, 8, 9], [0, 0, 2, 1, 0])


def test_no_draft_reaches_past_an_answer_or_the_row():
    record = {"input_ids": list(range(10)), "loss_mask": [0, 1, 1, 1, 0, 0, 1, 1, 1, 1]}
    assert one(record).following.tolist() == [0, 2, 1, 0, 0, 0, 3, 2, 1, 0]
    assert one(record, max_length=8).following.tolist() == [0, 2, 1, 0, 0, 0, 1, 0]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [USER, ASSISTANT]},
        {"messages": [USER, ASSISTANT, USER]},
        {"conversations": [{"from": "human", "value": "Sort: fox."}, {"from": "gpt", "value": "The fox."}]},
        {"prompt": "Sort: fox.", "completion": "The fox."},
        {"prompt": "Sort: fox.", "response": "The fox."},
        {"prompt": [USER], "completion": [ASSISTANT]},
    ],
)
def test_every_way_to_give_an_answer_as_text(record):
    tokens, length, _ = one(record, given_answers=True)
    prompt = TOKENIZER.apply_chat_template([USER], add_generation_prompt=True, tokenize=False)
    assert (TOKENIZER.decode(tokens[:length]), TOKENIZER.decode(tokens[length:])) == (prompt, "The fox.")
    assert not one(record).is_answered


def test_a_record_with_text_and_ids_is_a_prompt_unless_its_answer_is_asked_for(monkeypatch):
    warnings = []
    monkeypatch.setattr("specjax.training.data.log.warning", lambda text, *args: warnings.append(text % args))
    record = {"messages": [USER], "input_ids": [5], "output_ids": [6, 7]}
    assert one(record).tokens.tolist() == one({"messages": [USER]}).tokens.tolist()
    assert one(record, given_answers=True).tokens.tolist() == [5, 6, 7]
    assert warnings == ["1 records are read as text, so their output_ids are not used, the first at data[0]"]


def test_only_a_run_that_began_on_a_tables_lines_reads_them(tmp_path):
    for name in ("a.txt", "a.csv"):
        (tmp_path / name).write_text("id,prompt\n1,Sort: fox.")
    table = {"data": tmp_path / "a.csv", "output": tmp_path}
    with pytest.raises(ConfigError, match="is a table"):
        split_of(None, **table)
    of_lines = split_of(None, data=tmp_path / "a.txt").digest()
    (tmp_path / "run.json").write_text(json.dumps({"run": {"data": of_lines}}))
    assert split_of(None, **table).digest() == of_lines


def test_all_answers_to_a_prompt_lie_on_one_side_and_count_once():
    records = [{"input_ids": [prompt], "output_ids": [answer] * 2} for answer in (1, 2, 3, 1) for prompt in range(5)]
    split = split_of(records, held_out=2)
    assert (len(split.training), len(split.held_out)) == (9, 6)
    assert not {own.tokens[0] for own in split.training} & {own.tokens[0] for own in split.held_out}
    assert split.digest() != split_of([*records, {"input_ids": [0], "output_ids": [4, 4]}], held_out=2).digest()


def test_ids_come_from_parquet_as_from_json(tmp_path):
    parquet, pyarrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    records = [{"input_ids": [5, 6], "output_ids": [7, 8]}, {"input_ids": [9], "output_ids": None}]
    parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    digests = {split_of(None, data=tmp_path / name).digest() for name in ("a.parquet", "a.jsonl")}
    assert digests == {split_of(records).digest()}


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"input_ids": [768]}, {}, "input_ids holds 768, but must hold integers from 0 to 767"),
        ({"input_ids": [1], "output_ids": [-1]}, {}, "output_ids holds -1"),
        ({"input_ids": [1.5]}, {}, "input_ids must be a list of integers"),
        ({"input_ids": "1 2"}, {}, "input_ids must be a list of integers"),
        ({"input_ids": [[1], [2, 3]]}, {}, "input_ids must be a list of integers"),
        ({"input_ids": [1], "output_ids": []}, {}, "output_ids must be a list of integers, and not an empty one"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, {}, "loss_mask has 1 values, but input_ids has 2"),
        ({"input_ids": [1, 2], "loss_mask": [0, 0.5]}, {}, "loss_mask holds 0.5"),
        ({"input_ids": [1, 2], "labels": [-100, -100]}, {}, "labels marks no token"),
        ({"input_ids": [1], "output_ids": [2], "labels": [1]}, {}, "output_ids and labels both"),
        ({"input_ids": [1]}, {"given_answers": True}, "given_answers is set, but the record has none of output_ids"),
        ({"messages": [USER]}, {"given_answers": True}, "there is no answer"),
        ({"output_ids": [1]}, {}, "expected an object with one of"),
    ],
)
def test_a_bad_record_is_named(record, options, message):
    with pytest.raises(ConfigError, match=rf"data\[0\]: {message}"):
        one(record, **options)
