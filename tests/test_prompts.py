import json
import sys

import pytest

from specjax import ConfigError
from specjax.prompts import read_prompts

ASK = {"role": "user", "content": "é\u2028?"}
RECORDS = [
    {"question_id": 1, "category": "math", "turns": ["1 + 1?", "And twice that?"]},
    {
        "conversations": [
            {"from": "system", "value": "S"},
            {"from": "human", "value": "Hi"},
            {"from": "gpt", "value": "!"},
        ]
    },
    {
        "messages": [
            ASK,
            {"role": "assistant", "content": "A"},
            {"role": "user", "content": [{"type": "text", "text": "B"}]},
        ]
    },
]
WANTED = [
    ("math", [{"role": "user", "content": "1 + 1?"}]),
    ("all", [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}]),
    ("all", [ASK, {"role": "assistant", "content": "A"}, {"role": "user", "content": "B"}]),
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(prompt.category, prompt.messages) for prompt in read_prompts(tmp_path / name)]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", "\n".join(LINES)),
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n  \r\n"),
        ("a.jsonl", "".join(f"\ufeff{line}\n" for line in LINES)),
        ("a.JSONL", "\r".join(LINES).encode("utf-16")),
        ("a.json", json.dumps(RECORDS, indent=2)),
        ("a.txt", "\n".join(LINES)),
        ("no-suffix", "\n".join(LINES)),
    ],
)
def test_every_format_as_people_save_it(name, content, tmp_path):
    assert read(tmp_path, name, content) == WANTED


def test_a_records_own_system_prompt_comes_first(tmp_path):
    records = [{"system": "Be brief", "conversations": RECORDS[1]["conversations"][start:]} for start in (1, 0)]
    prompts = read(tmp_path, "a.json", json.dumps(records))
    assert [[turn["content"] for turn in turns] for _, turns in prompts] == [["Be brief", "Hi"], ["S", "Hi"]]


def test_a_table_or_an_indented_object_is_not_taken_for_lines(tmp_path):
    with pytest.raises(ConfigError, match=r"a\.csv is a table"):
        read(tmp_path, "a.csv", 'id,prompt\n1,"Count, please"')
    with pytest.raises(ConfigError, match="line 1: not valid JSON"):
        read(tmp_path, "a", json.dumps({"prompt": "hi"}, indent=2))
    assert len(read(tmp_path, "b.csv", "Count, please\nAnd again")) == 2


def test_plain_text_is_a_prompt_a_line(tmp_path):
    prompts = read(tmp_path, "a.txt", '\ufeff{"a": 1} is what?\r\n\r\n[b]\r\n')
    assert [messages[0]["content"] for _, messages in prompts] == ['{"a": 1} is what?', "[b]"]


@pytest.mark.parametrize(
    "line, message",
    [
        ('{"turns": ["a"', "not valid JSON"),
        ('{"text": "a"}', "expected an object with one of"),
        ('{"turns": [3]}', "a turn must be"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', "unknown role 'robot'"),
        ('{"messages": [{"role": "system", "content": "a"}]}', "no user turn"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "must be text"),
        ("\xe9", "not UTF-8"),
    ],
)
def test_a_bad_line_is_named(line, message, tmp_path):
    with pytest.raises(ConfigError, match=f"a.jsonl, line 3: .*{message}"):
        read(tmp_path, "a.jsonl", f"{LINES[0]}\n\n{line}\n".encode("latin-1"))


def test_empty_sharegpt_conversations_are_left_out_aloud(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("specjax.prompts.log.warning", lambda text, *args: warnings.append(text % args))
    assert read(tmp_path, "a.jsonl", f'{LINES[1]}\n{{"conversations": []}}') == WANTED[1:2]
    assert warnings == [f"Left out 1 conversations with no user text, the first at {tmp_path}/a.jsonl, line 2"]


def test_an_empty_or_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match="holds no prompts"):
        read(tmp_path, "a.jsonl", "\n")
    with pytest.raises(ConfigError, match="cannot read"):
        read_prompts(tmp_path / "absent")


SAVE = {"name": "save", "arguments": {"city": "Tromsø"}}


@pytest.mark.parametrize(
    "tools, calls",
    [
        (
            [{"type": "function", "function": {"name": "save"}}],
            [{"id": "c", "type": "function", "function": SAVE | {"arguments": json.dumps(SAVE["arguments"])}}],
        ),
        ([{"type": "function", "name": "save", "description": None}], [{"id": "c", "function": SAVE}]),
        ('[{"name": "save"}]', json.dumps([SAVE | {"id": "c"}])),
    ],
)
def test_tools_and_calls_as_data_sets_hold_them(tools, calls, tmp_path):
    result = {"role": "tool", "content": "ok", "tool_call_id": "c"}
    messages = [ASK | {"tool_calls": None}, {"role": "assistant", "tool_calls": calls}, result, ASK]
    (tmp_path / "a.jsonl").write_text(json.dumps({"tools": tools, "messages": messages}))
    (prompt,) = read_prompts(tmp_path / "a.jsonl")
    assert prompt.tools == [{"type": "function", "function": {"name": "save"}}]
    call = {"id": "c", "type": "function", "function": SAVE}
    assert prompt.messages == [ASK, {"role": "assistant", "content": "", "tool_calls": [call]}, result, ASK]


@pytest.mark.parametrize(
    "tools, call, message",
    [
        ({"name": "save"}, SAVE, "tools must be a list"),
        ("save", SAVE, "tools: not valid JSON"),
        (["save"], SAVE, "each of tools must be a function with a name"),
        (None, {"function": {}}, "each of tool_calls must be a function with a name"),
        (None, SAVE | {"arguments": '{"city'}, "the arguments of save: not valid JSON"),
        (None, SAVE | {"arguments": "[1]"}, "the arguments of save: expected a JSON object"),
    ],
)
def test_a_bad_tool_or_call_is_named(tools, call, message, tmp_path):
    record = {"tools": tools, "messages": [{"role": "assistant", "tool_calls": [call]}, ASK]}
    with pytest.raises(ConfigError, match=f"a.jsonl, line 1.*{message}"):
        read(tmp_path, "a.jsonl", json.dumps(record))


def test_a_folder_is_read_in_the_order_of_its_shards(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("specjax.prompts.log.warning", lambda text, *args: warnings.append(text % args))
    for name in ("README.md", "_SUCCESS", ".hidden.json"):
        (tmp_path / name).write_text("no prompts")
    with pytest.raises(ConfigError, match="holds no file that ends in"):
        read_prompts(tmp_path)
    (tmp_path / "b.json").write_text(json.dumps(RECORDS[1:]))
    (tmp_path / "a.jsonl").write_text(LINES[0])
    assert [(prompt.category, prompt.messages) for prompt in read_prompts(tmp_path)] == WANTED
    assert warnings == [f"Left out 1 entries of {tmp_path} that are not JSON or parquet, such as README.md"]


def test_parquet_has_a_column_for_every_key_of_any_row(tmp_path):
    parquet, pyarrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    rows = [dict.fromkeys(("turns", "category", "conversations")) | record for record in (*RECORDS[:2], {})]
    file = tmp_path / "a.parquet"
    parquet.write_table(pyarrow.Table.from_pylist(rows[:2]), file, row_group_size=1)
    assert read(tmp_path, file.name, file.read_bytes()) == WANTED[:2]
    with pytest.raises(ConfigError, match=r"cannot read \S+cut.parquet: "):
        read(tmp_path, "cut.parquet", file.read_bytes()[:-9])
    parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    with pytest.raises(ConfigError, match=r"a\.parquet, row 3: expected an object with one of"):
        read_prompts(file)


def test_parquet_without_its_library_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ConfigError, match=r"needs pyarrow: pip install 'specjax\[train\]'"):
        read(tmp_path, "a.parquet", b"")
