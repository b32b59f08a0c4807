"""`drafter check`, and what `serve` makes of the same check."""

import json

import pytest

from sgl_eagle.checkpoint.check import check_drafter
from sgl_eagle.checkpoint.loader import served_folder
from sgl_eagle.cli.main import main
from sgl_eagle.launch.options import parse_options
from sgl_eagle.launch.preflight import free_port
from sgl_eagle.launch.prepare import prepare
from support.layouts import DECODER, OUTPUTS, TARGET, drafter, layer, weights, write


@pytest.fixture
def target(tmp_path):
    return write(tmp_path / "target", TARGET, weights({"norm": 64}, 0))


def serve_flags(target, folder, *flags):
    return [*map(str, [target, "--drafter", folder, "--device=cpu", "--port", free_port(), *flags])]


def test_the_report_needs_only_the_targets_config(tmp_path, target, capsys):
    (target / "model.safetensors").unlink()
    folder = write(tmp_path / "drafter", *drafter("speculators"))
    command = ["drafter", "check", str(folder), "--target", str(target)]
    assert main(command) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        "layout:      speculators",
        "layers:      outputs of [1, 3, 4], from ids [2, 4, 5], read as layer inputs",
        "vocabulary:  8 of 320 tokens, mapped by d2t",
        "verdict:     good",
    ]
    assert main([*command, "--json", "--drafter-layer-ids", "output"]) == 0
    assert json.loads(capsys.readouterr().out)["layers"] == [2, 4, 5]


def test_both_commands_give_every_fault(tmp_path, target, capsys):
    config, tensors = drafter("SpecForge")
    del tensors["d2t"], tensors["norm.weight"]
    folder = write(tmp_path / "drafter", config, tensors)
    (target / "model.safetensors").write_text("The target's weights are looked at later.")
    assert main(["drafter", "check", str(folder), "--target", str(target)]) == 1
    assert main(["serve", *serve_flags(target, folder)]) == 1
    for text in capsys.readouterr():
        assert "there is no d2t" in text
        assert "missing tensors: norm.weight" in text


@pytest.mark.parametrize(
    ("config", "algorithm"),
    [
        ({"architectures": ["SomeNewModelEagle3"]}, "EAGLE3"),
        ({"architectures": ["LlamaForCausalLMEagle"]}, "EAGLE"),
        ({"architectures": ["LlamaForCausalLM"]}, "EAGLE"),
        ({"architectures": ["LlamaForCausalLM"]}, "STANDALONE"),
        ({"speculators_model_type": "dspark"}, "DSPARK"),
        (
            {
                "architectures": ["LlamaForCausalLMEagle3"],
                "eagle_config": {"use_aux_hidden_state": False},
            },
            "EAGLE3",
        ),
    ],
)
def test_serve_passes_on_other_kinds_of_drafter(tmp_path, target, config, algorithm):
    folder = write(tmp_path / "drafter", DECODER | config, layer("layers.0", first=False))
    flags = serve_flags(target, folder, "--speculative-algorithm", algorithm)
    _, server = prepare(parse_options(flags))
    assert {str(folder), f"--speculative-algorithm={algorithm}"} <= set(server._arguments)
    assert check_drafter(folder, TARGET).verdict != "good"


def test_what_the_check_finds_reaches_sglangs_command_line(tmp_path, target, capsys):
    config, tensors = drafter("speculators")
    window = {"layer_types": ["sliding_attention"], "sliding_window": 12}
    config["transformer_layer_config"] = config["transformer_layer_config"] | window
    folder = write(tmp_path / "drafter", config, tensors)
    options = parse_options(serve_flags(target, folder, "--speculative-algorithm=EAGLE"))
    plan, server = prepare(options)
    found = {"--speculative-algorithm=EAGLE3", "--speculative-draft-window-size=11"}
    assert found <= set(server._arguments)
    assert "speculation: EAGLE3, drafter" in capsys.readouterr().err
    assert plan.options is options


def test_a_drafter_that_sglang_reads_correctly_is_served_as_it_is(tmp_path):
    folder = write(tmp_path, *drafter("SpecForge"))
    assert served_folder(check_drafter(folder, TARGET)) == folder


@pytest.mark.parametrize(("producer", "encoding"), [("AngelSlim", "utf-8"), ("ModelOpt", "utf-16")])
def test_any_other_is_linked_to_and_left_unchanged(tmp_path, monkeypatch, producer, encoding):
    monkeypatch.setenv("SGL_EAGLE_CACHE", str(tmp_path / "cache"))
    config, tensors = drafter(producer)
    folder = write(tmp_path / "drafter", config, tensors)
    (folder / "config.json").write_text(json.dumps(config), encoding)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    report = check_drafter(folder, TARGET)
    served = served_folder(report)
    assert json.loads((served / "config.json").read_text()) == report.config
    assert {file: file.read_bytes() for file in folder.iterdir()} == before

    (served / "model.safetensors").unlink()
    assert (served_folder(report) / "model.safetensors").readlink().parent == folder
    # The server's own messages name the folder that it was given.
    again = check_drafter(served, TARGET)
    assert (again.folder, again.layout, again.layers) == (folder, producer, OUTPUTS)
