"""`sgl-eagle patch`, on a stand-in for SGLang and a series of its own."""

import dataclasses
import json
from pathlib import Path

import pytest

from sgl_eagle.cli.main import main


@pytest.fixture
def cli(tiny_series, monkeypatch, capsys):
    for module in ("sgl_eagle.cli.patch", "sgl_eagle.patching.tree"):
        monkeypatch.setattr(f"{module}.load_series", lambda: tiny_series)

    def cli(*argv):
        return main(["patch", *map(str, argv)]), *capsys.readouterr()

    return cli


def test_list(cli, make_wheel):
    status, out, _ = cli("list")
    assert status == 0
    assert out.startswith("add_step\n  Show the engine\n  SGLang ==1.0.1; upstream: not sent\nfor_")
    (row,) = json.loads(cli("list", "--json", "--sglang", make_wheel())[1])
    assert (row["name"], row["files"]) == ("add_step", ["srt/engine.py"])


def test_list_names_the_files_of_the_given_release(cli, tiny_series, make_wheel):
    patch = tiny_series["add_step"]
    moved = patch.edits[0].before("1", file="srt/older.py")
    tiny_series["add_step"] = dataclasses.replace(patch, edits=moved)
    assert json.loads(cli("list", "--json")[1])[0]["files"] == ["srt/engine.py", "srt/older.py"]
    (row,) = json.loads(cli("list", "--json", "--sglang", make_wheel())[1])
    assert row["files"] == ["srt/engine.py"]


def test_check_passes_and_writes_nothing(cli, make_folder, cache):
    status, out, _ = cli("check", "--sglang", make_folder())
    assert status == 0
    assert out.startswith("ok      add_step\nskipped for_the_past\n1 of 1 patches fit SGLang 1.0.1")
    assert not cache.exists()


def test_check_tries_an_unsupported_release(cli, make_wheel):
    wheel = make_wheel("2.0", extra={"sglang/srt/engine.py": "def start(): pass\n"})
    status, out, err = cli("check", "--json", "--sglang", wheel)
    report = json.loads(out)
    assert (status, report["ok"], report["supported"]) == (1, False, False)
    assert "2.0 is not supported" in err
    assert report["misfits"] == [
        {
            "patch": "add_step",
            "file": "srt/engine.py",
            "scope": "start",
            "anchor": "steps = ...",
            "found": 0,
            "expected": 1,
            "reason": "",
        }
    ]


def test_diff(cli, make_wheel):
    wheel = make_wheel(extra={"sglang/srt/engine.py": "def start():\n  steps = []\n  return"})
    assert cli("diff", "--sglang", wheel) == (
        0,
        "--- a/sglang/srt/engine.py\n+++ b/sglang/srt/engine.py\n@@ -1,3 +1,4 @@\n"
        " def start():\n   steps = []\n+  steps += ['ours']\n   return\n"
        "\\ No newline at end of file\n",
        "",
    )


def test_apply_then_clean(cli, make_wheel):
    status, out, err = cli("apply", "--sglang", make_wheel())
    (tree,) = out.splitlines()
    assert status == 0
    assert "patching SGLang 1.0.1" in err
    assert "'ours'" in Path(tree, "sglang/srt/engine.py").read_text()
    assert json.loads(cli("clean", "--json")[1]) == {"removed": [tree], "in_use": []}
    assert not Path(tree).exists()
    assert cli("clean") == (0, "nothing to remove\n", "")


@pytest.mark.parametrize(
    ("spec", "status", "message"),
    [("0.4.0", 1, "SGLang 0.4.0 (as requested) is not supported"), ("no/such.whl", 2, "no/such")],
)
def test_apply_refuses(cli, spec, status, message):
    result = cli("apply", "--sglang", spec)
    assert result[:2] == (status, "")
    assert message in result[2]


def test_an_unwritable_cache(cli, make_folder, cache):
    cache.write_text("A file in the way stops root too, which permissions would not.")
    status, out, err = cli("apply", "--sglang", make_folder())
    assert (status, out) == (1, "")
    assert f"cannot write to the cache folder {cache}" in err
