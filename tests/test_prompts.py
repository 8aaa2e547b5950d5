import json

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
