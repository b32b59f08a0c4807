import json
import random
import tracemalloc

import pytest

from sgl_eagle.client import prompts
from sgl_eagle.client.prompts import read_prompts
from sgl_eagle.common.errors import SglEagleError

TEXTS = ["Why is 2 + 2 = 4?", 'Say "grüß dich" \u2028 in 中文 🙂', "[urgent] {name}, what now?"]


def user(text):
    return {"role": "user", "content": text}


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
    return list(read_prompts(path))


@pytest.mark.parametrize("form", [*FORMS, "text"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_every_form_as_people_save_it_gives_the_same_prompts(tmp_path, form, encoding):
    if form == "text":
        files = {"p.txt": "\n \n".join(TEXTS), "p": "\n".join(TEXTS) + "\n"}
    else:
        records = list(map(FORMS[form], TEXTS))
        lines = "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records)
        files = {"p.jsonl": lines, "p.json": json.dumps(records, indent=2)}
        files["p.txt"] = json.dumps(records)
    for name, content in files.items():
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
        (b'{"title": "a"}', '"messages", "conversations", "turns" or "prompt"'),
        (b'{"turns": []}', "expected a string"),
        (b'{"turns": [5]}', "found 5"),
        (b'{"prompt": "  "}', "is empty"),
        (b'{"messages": "hi"}', "list of messages"),
        (b'{"conversations": [{"from": "gpt", "value": "a"}]}', "no message from the user"),
        (b'{"messages": [{"role": "tool"}, {"role": "user", "content": "a"}]}', "not 'tool'"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "an image"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"prompt": "\\ud83d"}', "not text"),
        pytest.param(b'{"a":' * 100_000, "too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(SglEagleError, match=r"prompts\.jsonl, line 3: ") as error:
        read(tmp_path, b'"one"\r\n\r\n' + line + b'\r\n{"prompt": "two"}\r\n')
    assert cause in str(error.value)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.txt", b" \n\n", "no prompts"),
        ("p.json", b"[]", "no prompts"),
        ("p.json", b'["a",\n"b"', "line 2: not valid JSON"),
        ("p.json", b'["a",\n"b",', "line 2: not valid JSON"),
        ("p.txt", b"fine\ncaf\xe9", "line 2: .* UTF-8"),
        ("p", b"\x1f\x8b\x08\x00\x00", "not text"),
        ("p.txt", "ab".encode("utf-16")[:-1], "not text"),
        ("p.csv", b"id,prompt\n1,Why?", "is a .csv file"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, name, content, cause):
    with pytest.raises(SglEagleError, match=cause):
        read(tmp_path, content, name)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(prompts.MAX_FILE_BYTES + 1)
    with pytest.raises(SglEagleError, match="the limit is 1,000,000,000"):
        next(read_prompts(tmp_path / "big.txt"))


@pytest.mark.parametrize("seed", range(20))
def test_records_and_line_numbers_survive_the_edges_of_the_buffer(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(prompts, "MAX_RECORD_CHARACTERS", 60)
    rng = random.Random(seed)
    texts = ["x" * rng.randint(1, 45) for _ in range(50)]
    gaps = ["\n" * rng.choice([1, 2, 300]) for _ in texts]
    for name, show in (("p.txt", str), ("p.jsonl", lambda text: json.dumps({"prompt": text}))):
        content = "".join(show(text) + gap for text, gap in zip(texts, gaps, strict=True))
        assert read(tmp_path, content, name) == [[user(text)] for text in texts]
        with pytest.raises(SglEagleError, match=f"line {len(''.join(gaps)) + 1}: .* at most 60"):
            read(tmp_path, content + show("x" * 500), name)


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_RECORD_CHARACTERS", 10_000)
    path = tmp_path / "p.json"
    path.write_text(json.dumps([{"prompt": "x" * 5000}] * 1000))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_prompts(path)) == 1000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [1, 7, 64])
def test_prompts_and_places_do_not_depend_on_the_size_of_a_read(tmp_path, monkeypatch, size):
    monkeypatch.setattr(prompts, "_READ_CHARACTERS", size)
    rng, file = random.Random(size), tmp_path / "p"
    texts = ["x" * rng.randint(1, 900) for _ in range(30)]
    array = json.dumps([{"n": 1e-9, "prompt": text} for text in texts])
    for content in (array, "\n".join(texts)):
        file.write_text(content)
        assert [prompt[0]["content"] for prompt in prompts.read_prompts(file)] == texts
    file.write_text(f"{array[:-1]}, oops]")
    with pytest.raises(SglEagleError, match=rf"line 1: .* column {len(array) + 2}\."):
        list(prompts.read_prompts(file))
