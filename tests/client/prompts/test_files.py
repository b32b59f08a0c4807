"""Text, JSON and gzip: encodings, broken records, limits and memory."""

import gzip
import json
import random
import re
import tracemalloc

import pytest

from sgl_eagle.client.prompts import files, read_prompts, reader, stream
from sgl_eagle.common.errors import SglEagleError
from support.prompt_files import SAMPLES, bodies, save, user

TEXTS = ["Why is 2 + 2 = 4?", 'Say "grüß dich" \u2028 in 中文 🙂', "[urgent] {name}, what now?"]


ANSWER = {"role": "assistant", "content": "Because."}
FORMS = {
    "string": lambda text: text,
    "prompt": lambda text: {"prompt": text},
    "openai": lambda text: {"model": "m", "messages": [user(text), ANSWER]},
    "openai parts": lambda text: {"messages": [user([{"type": "text", "text": text}])]},
    "openai batch": lambda text: {"custom_id": "1", "body": {"messages": [user(text)]}},
    "bare messages": lambda text: [user(text)],
    "mt-bench": lambda text: {"question_id": 1, "turns": [text, "And then?"]},
    "sharegpt": lambda text: {
        "conversations": [
            {"from": "human", "value": text},
            {"from": "gpt", "value": "Because."},
            {"from": "human", "value": "And then?"},
        ]
    },
}


def read(tmp_path, content, name="prompts.jsonl"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [prompt.messages for prompt in read_prompts(path)]


@pytest.mark.parametrize("form", [*FORMS, "text"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_every_form_as_people_save_it_gives_the_same_prompts(tmp_path, form, encoding):
    if form == "text":
        contents = {"p.txt": "\n \n".join(TEXTS), "p": "\n".join(TEXTS) + "\n"}
    else:
        records = list(map(FORMS[form], TEXTS))
        lines = "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records)
        contents = {"p.jsonl": lines, "p.json": json.dumps(records, indent=2)}
        contents["p.txt"] = json.dumps(records)
        if form != "string":  # Lines in quotes are text.
            contents["lines.txt"] = lines
    for name, content in contents.items():
        for end in ("\n", "\r\n", "\r"):
            saved = f"\n{content}".replace("\n", end).encode(encoding)
            assert read(tmp_path, saved, name) == [[user(text)] for text in TEXTS]


@pytest.mark.parametrize(
    "content",
    [
        b'{"prompt": "a", "score": NaN}\n{"prompt": "b", "low": -Infinity, "high": 1e999}',
        b'{"prompt": "a", "id": 123456789012345678901234567890}{"prompt": "b"}',
        b'{"prompt": "a", "unused": "\\udc00"}\n{"prompt": "b", "unused": "caf\xe9"}',
        b'\xef\xbb\xbf"a"\n\xef\xbb\xbf"b"\n',
        b'["a", "b",]',
        b'["a"]\n[]\n["b"]',
    ],
    ids=["nan", "big integer", "not text", "joined files", "last comma", "joined arrays"],
)
def test_json_that_is_not_strict_is_read(tmp_path, content):
    assert read(tmp_path, content) == [[user("a")], [user("b")]]


def test_an_openai_request_keeps_its_history(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, user("Why?"), ANSWER, user("Really?")]
    assert read(tmp_path, json.dumps({"messages": [*chat, ANSWER]})) == [chat]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"turns": ["cut off', "not valid JSON"),
        (b'{"turns": ["a"]', "not valid JSON"),
        (b"plain words", "not valid JSON"),
        (b'{"title": "a"}', "expected the prompt in messages/"),
        (b'{"turns": []}', "is empty"),
        (b'{"turns": [5]}', "found 5"),
        (b'{"prompt": "  "}', "is empty"),
        (b'{"messages": "hi"}', "list of messages"),
        (b'{"conversations": [{"from": "gpt", "value": "a"}]}', "no message from the user"),
        (b'{"messages": [{"role": "cook"}, {"role": "user", "content": "a"}]}', 'found "cook"'),
        (b'"prompt": "a key of a broken record"}', "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"prompt": "\\ud83d"}', "not text"),
        pytest.param(b'{"a":' * 100_000, "too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_skipped_and_named(tmp_path, capsys, line, cause):
    found = read(tmp_path, b'"one"\r\n\r\n' + line + b'\r\n{"prompt": "two"}\r\n')
    assert found == [[user("one")], [user("two")]]
    warning = capsys.readouterr().err
    assert "prompts.jsonl: skipped 1 of 3 records:\n  line 3: " in warning
    assert cause in warning


def test_half_of_a_file_may_be_unusable_and_no_more(tmp_path, capsys):
    assert len(bodies(SAMPLES / "stray-record.jsonl")) == 2
    warning = capsys.readouterr().err
    assert "skipped 2 of 4 records" in warning
    assert re.findall(r"line (\d): ", warning) == ["2", "3"]
    with pytest.raises(SglEagleError, match="3 of 5 records are unusable, and at most half may be"):
        read(tmp_path, (SAMPLES / "stray-record.jsonl").read_text() + "5")


def test_a_warning_stays_short_however_many_records_are_skipped(tmp_path, capsys):
    records = ["Why?"] * 200 + [""] * 100 + [{str(number): 1} for number in range(100)]
    assert len(bodies(save(tmp_path / "p.jsonl", records))) == 200
    warning = capsys.readouterr().err.splitlines()
    assert warning[1].endswith("209, 210 and 90 more: the prompt is empty.")
    assert warning[-1].endswith("and 81 more: other causes.")
    assert len(warning) == 2 + reader.CAUSES_NAMED


def test_a_file_of_the_wrong_kind_is_not_read_to_its_end(tmp_path):
    with pytest.raises(SglEagleError, match="its first 1,000 records are all unusable"):
        read(tmp_path, '{"title": "a"}\n' * 1000 + "[ broken")


@pytest.mark.parametrize(
    "lines",
    [['{"a": 1}', '{"b": 2}'], ['["b", "a"] sorted is?'], ['{"prompt": "a"} means?', "Why?"]],
)
def test_a_text_file_may_ask_about_json(tmp_path, lines):
    assert read(tmp_path, "\n".join(lines), "p.txt") == [[user(line)] for line in lines]


def test_a_text_file_of_records_may_have_a_broken_or_a_long_one(tmp_path):
    assert read(tmp_path, '{"prompt": "cut\n{"prompt": "a"}', "p.txt") == [[user("a")]]
    text = "x" * 100_000
    assert read(tmp_path, json.dumps({"prompt": text}), "p.txt") == [[user(text)]]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.txt", b" \n\n", "no prompts"),
        ("p.json", b"[]", "no prompts"),
        ("p.json", b'["a",\n"b"', "line 2: not valid JSON"),
        ("p.json", b'["a",\n"b",', "line 2: not valid JSON"),
        ("p.txt", b"caf\xe9", "line 1: .* UTF-8"),
        ("p.json", b'"a"\n{\n"prompt": oops,\n"b"\n}', "line 2: not valid JSON: .* line 3"),
        ("p.jsonl.gz", gzip.compress(b'"a"', mtime=0)[:-3], "not a whole gzip file"),
        ("p.jsonl.gz", b'"a"', "not a whole gzip file"),
        ("p", b"\x1f\x8b\x08\x00\x00", "not text"),
        ("p.txt", "ab".encode("utf-16")[:-1], "not text"),
        ("p.xlsx", b"PK", "is a .xlsx file"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, name, content, cause):
    with pytest.raises(SglEagleError, match=cause):
        read(tmp_path, content, name)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    with pytest.raises(SglEagleError, match="the limit is 1,000,000,000"):
        next(read_prompts(tmp_path / "big.txt"))


@pytest.mark.parametrize("seed", range(20))
def test_records_and_line_numbers_survive_the_edges_of_the_buffer(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(files, "MAX_RECORD_CHARACTERS", 60)
    rng = random.Random(seed)
    texts = ["x" * rng.randint(1, 45) for _ in range(50)]
    gaps = ["\n" * rng.choice([1, 2, 300]) for _ in texts]
    for name, show in (("p.txt", str), ("p.jsonl", lambda text: json.dumps({"prompt": text}))):
        content = "".join(show(text) + gap for text, gap in zip(texts, gaps, strict=True))
        assert read(tmp_path, content, name) == [[user(text)] for text in texts]
        with pytest.raises(SglEagleError, match=f"line {len(''.join(gaps)) + 1}: .* at most 60"):
            read(tmp_path, content + show("x" * 500), name)


@pytest.mark.parametrize(
    "limit", [10**7, pytest.param(files.MAX_FILE_BYTES, marks=pytest.mark.full)]
)
def test_a_gzip_bomb_is_refused_before_its_first_prompt(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", limit)
    (tmp_path / "p.txt.gz").write_bytes(gzip.compress(b"a\n" * 10**6) * (limit // 10**6))
    with pytest.raises(SglEagleError, match=f"has unpacked to .* the limit is {limit:,}"):
        next(read_prompts(tmp_path / "p.txt.gz"))


@pytest.mark.parametrize("name", ["p.jsonl.gz", "p.csv", "p.parquet"])
def test_a_record_past_the_limit_refuses_the_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "MAX_RECORD_CHARACTERS", 60)
    with pytest.raises(SglEagleError, match="a record may have at most 60 characters"):
        bodies(save(tmp_path / name, [{"prompt": "a"}, {"prompt": "b"}, {"prompt": "x" * 61}]))


@pytest.mark.parametrize("name", ["p.json", "p.jsonl.gz", "p.csv", "p.csv.gz", "p.parquet"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    path = save(tmp_path / name, [{"prompt": "x" * 10_000}] * 1000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_prompts(path)) == 1000
        assert tracemalloc.get_traced_memory()[1] < 1_500_000  # of 10 MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [1, 7, 64])
def test_prompts_and_places_do_not_depend_on_the_size_of_a_read(tmp_path, monkeypatch, size):
    monkeypatch.setattr(stream, "_READ_CHARACTERS", size)
    rng, file = random.Random(size), tmp_path / "p"
    texts = ["x" * rng.randint(1, 900) for _ in range(30)]
    array = json.dumps([{"n": 1e-9, "prompt": text} for text in texts])
    for content in (array, "\n".join(texts)):
        file.write_text(content)
        assert [prompt.messages[0]["content"] for prompt in read_prompts(file)] == texts
    file.write_text(f"{array[:-1]}, oops]")
    with pytest.raises(SglEagleError, match=rf"line 1: .* column {len(array) + 2}\."):
        list(read_prompts(file))
