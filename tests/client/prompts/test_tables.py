"""CSV, TSV and Parquet, as spreadsheets and data libraries save them."""

import pyarrow
import pytest
from pyarrow import parquet

from sgl_eagle.client.prompts import files, read_prompts
from sgl_eagle.common.errors import SglEagleError
from support.prompt_files import bodies, save, user

PROMPTS = [{"messages": [user("Why, é?")]}, {"messages": [user('Say "a"\nor b.')]}]
TABLE = 'id,prompt\n1,"Why, é?"\n2,"Say ""a""\nor b."\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE.replace("\n", "\r\n"),
        TABLE.replace("id,prompt", "ID, Prompt ,").replace('1,"', '1, "') + ",\n\n",
        "My prompts\n\n" + TABLE.replace("\n2", "\n\ufeffid,prompt\n2"),
        'sep=;\nid;prompt\n1;Why, é?\n2;"Say ""a""\nor b."',
        'prompt\nWhy, é?\n"Say ""a""\nor b."',
    ],
    ids=["plain", "crlf", "padded", "titled and joined", "semicolons", "one column"],
)
def test_a_table_as_people_save_it_gives_the_same_prompts(tmp_path, text, encoding, capsys):
    (tmp_path / "P.CSV").write_bytes(text.encode(encoding))
    assert (bodies(tmp_path / "P.CSV"), capsys.readouterr().err) == (PROMPTS, "")


def test_a_bad_row_is_named_by_its_first_line(tmp_path, capsys):
    (tmp_path / "p.csv").write_text(TABLE + "3,Why, then?\n4,\n")
    assert bodies(tmp_path / "p.csv") == PROMPTS
    warning = capsys.readouterr().err
    assert "line 5: it has more cells than the header" in warning
    assert "line 6: the prompt is empty" in warning


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.csv", TABLE + '3,"Why\n4,How?\n', "line 5: not valid CSV"),
        ("p.csv", "Why?\nHow?\n", "found only 'Why\\?'. Name its column"),
        ("p.csv", "prompt,Prompt\na,b\n", "two columns are named prompt"),
        ("p.csv", "id,prompt\n", "holds no prompts"),
        ("p.csv", "\n", "holds no prompts"),
        ("p.parquet", TABLE, "as Parquet: .* Export it again"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(SglEagleError, match=cause):
        bodies(tmp_path / name)


def test_parquet_rows_are_numbered_and_unused_columns_may_hold_anything(tmp_path, capsys):
    times = pyarrow.array([1, 2, 3], pyarrow.timestamp("ns"))
    texts = ["Why, é?", None, 'Say "a"\nor b.']
    table = pyarrow.table({"Prompt": texts, "at": times, "hash": [b"\xff"] * 3})
    parquet.write_table(table, tmp_path / "p.parquet", row_group_size=2)
    assert bodies(tmp_path / "p.parquet") == PROMPTS
    assert "row 2: the prompt is empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    "texts",
    [["x" * 9000] * 200, [f"{n:9000}" for n in range(200)]],
    ids=["repeated", "compressible"],
)
def test_a_small_parquet_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch, texts):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10**6)
    with pytest.raises(SglEagleError, match=r"unpacked to .* the limit is 1,000,000"):
        bodies(save(tmp_path / "p.parquet", [{"prompt": text} for text in texts]))


def test_arrows_memory_does_not_grow_with_a_row_group(tmp_path):
    peaks = []
    for rows in (300, 1200):
        path = tmp_path / f"{rows}.parquet"
        table = pyarrow.table({"prompt": [f"{n:010000}" for n in range(rows)]})
        parquet.write_table(table, path, compression="none", write_batch_size=8)
        before = pyarrow.total_allocated_bytes()
        peaks.append(max(pyarrow.total_allocated_bytes() - before for _ in read_prompts(path)))
    assert peaks[1] < 1.2 * peaks[0] < path.stat().st_size / 2
