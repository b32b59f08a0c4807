import csv
import json
import shutil
from html.parser import HTMLParser

import pytest
from PIL import Image

from sgl_eagle.bench.sweep.results import begin_or_resume, load
from sgl_eagle.cli.main import main
from sgl_eagle.common.errors import SglEagleError


def test_version_1_opens_and_is_drawn_again(tmp_path, version_1, capsys):
    shutil.copy(version_1, tmp_path / "results.json")
    assert main(["bench", "report", str(tmp_path), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert (rows[1]["arm"], rows[1]["accept_length"]["value"]) == ("on", 1.4375)
    assert rows[1]["ratio"] == pytest.approx(
        {"value": 0.781, "low": 0.554, "high": 1.101}, abs=1e-3
    )
    with (tmp_path / "summary.csv").open() as file:
        assert [line["verdict"] or None for line in csv.DictReader(file)] == [
            row["verdict"] for row in rows
        ]
    assert [Image.open(path).format for path in tmp_path.glob("*.png")] == ["PNG"] * 3
    assert (tmp_path / "results.json").read_bytes() == version_1.read_bytes()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text(tmp_path, version_1, capsys):
    odd = '=SUM(A1),"<script src=x></script> $\\nope{$ {{ 1 }} 中'
    text = version_1.read_text()
    for name in ('"stock-adaptive"', '"llama"', '"built-in"'):
        text = text.replace(name, json.dumps(odd))
    error = json.dumps({"<iframe>\x1b[2J": 1})
    (tmp_path / "results.json").write_text(text.replace('"errors":{}', f'"errors":{error}', 1))
    assert main(["bench", "report", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert odd in printed and "\x1b" not in printed
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert odd in page.text and "<iframe>" in page.text
    assert not page.tags & {"script", "iframe", "link"}
    assert [source[:15] for source in page.sources] == ["data:image/png;"] * 3
    with (tmp_path / "summary.csv").open(encoding="utf-8") as file:
        assert f"'{odd}" in {line["arm"] for line in csv.DictReader(file)}


@pytest.mark.parametrize("cells", [1, 2])
def test_an_unfinished_sweep_is_drawn_and_called_that(tmp_path, sweep_of, capsys, cells):
    results = sweep_of(["on"], lambda *_: 1)
    del results.cells[cells:]
    results.cells[0].tokens, results.cells[0].outputs = [0], [None]
    results.save(tmp_path)
    assert main(["bench", "report", str(tmp_path)]) == 0
    assert f"Unfinished: {cells} of 24 cells" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1,', '"version": 2,', "Upgrade sgl-eagle"),
        ('"sgl-eagle-sweep"', '"other"', "was not written by"),
        ('"cells": [', '"cells": ', "is not valid JSON"),
        ('"tokens":[24]', '"tokens":[]', "damaged at cells.0: .* differ in length"),
        ('"seconds":0.4699', '"seconds":0', "damaged at cells.0.seconds"),
        ('"group":1', '"group":7', "not in group 7"),
    ],
)
def test_a_bad_file_is_named_and_never_overwritten(tmp_path, version_1, sweep_of, old, new, cause):
    text = version_1.read_text().replace(old, new, 1)
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(SglEagleError, match=cause):
        begin_or_resume(tmp_path, sweep_of(["on"]), keep_groups=True)
    assert (tmp_path / "results.json").read_text() == text


def test_only_the_same_experiment_resumes(tmp_path, sweep_of):
    begin_or_resume(tmp_path, sweep_of(["stock"]), keep_groups=True)
    assert begin_or_resume(tmp_path, sweep_of(["on"]), keep_groups=True).groups == [["off", "on"]]
    saved = sweep_of(["on"], lambda *_: 3)
    saved.save(tmp_path)
    upgraded = sweep_of(["on"])
    upgraded.machine.versions["torch"] = "9"
    for fresh, cause in (
        (sweep_of(["on"], max_tokens=5), "max_tokens = 24, not 5"),
        (sweep_of(["auto"]), "begun with arms"),
        (sweep_of(["on"], side_by_side=1), "interleaved = true, not false"),
        (upgraded, "versions torch"),
    ):
        with pytest.raises(SglEagleError, match=cause):
            begin_or_resume(tmp_path, fresh, keep_groups=False)
    resumed = begin_or_resume(tmp_path, sweep_of(["on"], side_by_side=1), keep_groups=True)
    assert resumed == load(tmp_path) == saved
