"""`drafter train` and `drafter eval`, on a tiny model's states."""

import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from sgl_eagle.datagen.corpus import Sample
from sgl_eagle.datagen.states import StatesWriter
from sgl_eagle.launch.preflight import free_port
from sgl_eagle.train import resume, trainer
from support import layouts, tiny
from support.layout_cases import CASES
from support.servers import COMMAND, environment
from support.training import run, status, write_states

FLAGS = ["--vocabulary=8", "--batch-tokens=256", "--learning-rate=0.01", "--held-out=0.15"]
FLAGS += ["--epochs=3", "--noise=0.1", "--follow-top=3", "--mlp-width=48"]
FLAGS += ["--batch-vocabulary=6", "--copy-heads=1"]
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def weights(folder):
    return load_file(folder / "model.safetensors")


def config(folder):
    return json.loads((folder / "config.json").read_text())


def assert_equal(folder, other):
    torch.testing.assert_close(weights(folder), weights(other), atol=0, rtol=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, teacher_states):
    out = tmp_path_factory.mktemp("trained") / "drafter"
    run("train", teacher_states, "--out", out, *FLAGS)
    return out


@pytest.fixture(scope="module")
def unseen(tmp_path_factory, teacher):
    return write_states(tmp_path_factory.mktemp("unseen") / "states", teacher, 24, seed=1)


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory, teacher_states):
    """The output of the same run as `trained`, stopped by Ctrl-C in its second epoch."""
    out, step = tmp_path_factory.mktemp("interrupted") / "drafter", trainer.Trainer._step

    def step_and_interrupt(trainer, *arguments):
        if trainer.progress.steps == 7:
            signal.raise_signal(signal.SIGINT)
        return step(trainer, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer.Trainer, "_step", step_and_interrupt)
        assert status("train", teacher_states, "--out", out, *FLAGS) == 130
    return out


def test_it_learns_what_holds_for_new_text(tmp_path, teacher_states, trained, unseen):
    run("train", teacher_states, "--out", tmp_path, *FLAGS, "--max-steps=1", "--learning-rate=1e-9")
    before, after = (run("eval", folder, unseen) for folder in (tmp_path, trained))
    assert after["accept_length"] > before["accept_length"] + 0.25
    assert sorted(path.name for path in trained.iterdir()) == ["config.json", "model.safetensors"]
    assert weights(trained)["midlayer.mlp.up_proj.weight"].shape == (48, 64)
    assert set(tiny.LIVELY) <= set((weights(trained)["d2t"] + torch.arange(8)).tolist())


def test_only_the_shards_with_the_embedding_norm_and_head_are_fetched(
    tmp_path, teacher, teacher_states, trained, monkeypatch
):
    snapshot, tensors = tmp_path / "commit", weights(teacher)
    files = {k: "model-layers" if "layers" in k else f"model-{k}.safetensors" for k in tensors}
    snapshot.mkdir()
    shutil.copy(teacher / "config.json", snapshot)
    (snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    def download(name, filename, revision, **_):
        if filename != "config.json":
            assert (name, revision) == ("some/model", "commit")
            (key,) = (key for key in files if files[key] == filename)
            save_file({key: tensors[key]}, snapshot / filename)
        return snapshot / filename

    def small_files(name, allow_patterns, **_):
        assert "*.safetensors" not in allow_patterns
        return snapshot

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.snapshot_download", small_files)
    run("train", teacher_states, "--target=some/model", "--out", tmp_path / "out", *FLAGS)
    assert len(list(snapshot.glob("*.safetensors"))) == 3
    assert_equal(tmp_path / "out", trained)


def test_held_out_figures_are_evals(tmp_path, teacher_states, unseen, capsys):
    flags = ["--mix=1,0", "--held-out=0", "--optimizer=adamw", "--max-steps=8"]
    result = run("train", teacher_states, unseen, "--out", tmp_path, *FLAGS, *flags)
    assert f"{unseen}: acceptance by position" in capsys.readouterr().err
    expected = run("eval", tmp_path, unseen)
    assert result["steps"] == 8
    assert result["held_out_acceptance"] == pytest.approx(
        expected["acceptance_by_position"], abs=0.02
    )
    assert "was trained on" not in capsys.readouterr().err
    assert status("eval", tmp_path, teacher_states, "--depth=5") == 0
    text, log = capsys.readouterr()
    assert "at depth 5" in text
    assert f"it was trained on {teacher_states}" in log


def test_a_time_limit_ends_the_run(tmp_path, teacher_states):
    assert run("train", teacher_states, "--out", tmp_path, "--max-minutes=1e-6")["steps"] == 1


@pytest.mark.full
def test_a_killed_run_resumes_to_the_same_weights(tmp_path, teacher_states, trained, capsys):
    out = tmp_path / "drafter"
    command = [
        COMMAND,
        "drafter",
        "train",
        teacher_states,
        "--out",
        out,
        *FLAGS,
        "--checkpoint-minutes=0",
    ]
    with subprocess.Popen(command, env=environment(ONE_THREAD)) as process:
        while not (out / "checkpoint/config.json").exists():
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    run("train", teacher_states, "--out", out, *FLAGS)
    assert "resuming after step" in capsys.readouterr().err
    assert_equal(out, trained)


def test_ctrl_c_leaves_a_usable_drafter_and_loses_no_step(
    tmp_path, teacher_states, trained, interrupted, capsys
):
    out = shutil.copytree(interrupted, tmp_path / "drafter")
    assert run("eval", out / "checkpoint", teacher_states)["accept_length"] > 1
    run("train", teacher_states, "--out", out, *FLAGS)
    assert "resuming after step 8" in capsys.readouterr().err
    assert_equal(out, trained)


def test_a_full_disk_at_the_end_loses_nothing(
    tmp_path, teacher_states, trained, interrupted, capsys
):
    out = shutil.copytree(interrupted, tmp_path / "drafter")
    (out / ".partial").mkdir()  # It cannot be opened for writing.
    assert status("train", teacher_states, "--out", out, *FLAGS) == 1
    assert "cannot write" in capsys.readouterr().err
    (out / ".partial").rmdir()
    run("train", teacher_states, "--out", out, *FLAGS)
    assert f"resuming after step {config(trained)['training']['steps']}" in capsys.readouterr().err
    assert_equal(out, trained)


def test_a_checkpoint_resumes_only_its_own_run(
    tmp_path, teacher_states, unseen, interrupted, capsys
):
    out = shutil.copytree(interrupted, tmp_path / "drafter")
    file = out / resume.FOLDER / resume.STATE

    def refused(message, states=teacher_states, *flags):
        before = file.read_bytes()
        assert status("train", states, "--out", out, *FLAGS, *flags) == 1
        assert message in capsys.readouterr().err
        assert file.read_bytes() == before

    refused("begun with --learning-rate 0.01, not 0.5", teacher_states, "--learning-rate=0.5")
    refused("begun with other states", unseen)
    torch.save(torch.load(file) | {"version": 2}, file)
    refused("format version 2")
    file.write_bytes(file.read_bytes()[:5000])
    refused("is damaged")


def test_a_kill_inside_the_first_checkpoint_leaves_a_folder_to_start_in(tmp_path, teacher_states):
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint/.partial").write_text("half")
    assert run("train", teacher_states, "--out", tmp_path, "--max-steps=1")["steps"] == 1


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return subprocess.run(
        [*command, COMMAND, "drafter", "train", *arguments],
        env=environment(ONE_THREAD | {"GLOO_SOCKET_IFNAME": "lo"}),
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_two_ranks_resume_and_train_as_one_does_with_twice_the_batches(
    tmp_path, teacher_states, interrupted
):
    one, two = (shutil.copytree(interrupted, tmp_path / name) for name in ("one", "two"))
    result = torchrun(teacher_states, "--out", two, *FLAGS, "--json")
    assert result.returncode == 0, result.stderr
    expected = run("train", teacher_states, "--out", one, *FLAGS, "--accumulate=2")
    assert json.loads(result.stdout) == expected | {"drafter": str(two)}
    assert config(two)["training"]["ranks"] == 2
    assert_equal(one, two)


@pytest.mark.full
def test_two_ranks_start_a_run_and_refuse_a_finished_one(tmp_path, teacher_states):
    one, two = tmp_path / "one", tmp_path / "two"
    assert torchrun(teacher_states, "--out", two, *FLAGS, "--checkpoint-minutes=0").returncode == 0
    run("train", teacher_states, "--out", one, *FLAGS, "--accumulate=2")
    assert_equal(one, two)
    again = torchrun(teacher_states, "--out", two, *FLAGS)
    assert (again.returncode, again.stderr.count("is not empty")) == (1, 1)


@pytest.mark.parametrize("name", ["SafeAILab", "speculators-qwen3"])
def test_fine_tuning_keeps_the_parents_head_and_vocabulary(tmp_path, teacher, name, capsys):
    case = CASES[name](layouts.drafter)
    parent = layouts.write(tmp_path / "parent", case.config, case.tensors, case.storage)
    states = write_states(tmp_path / "states", teacher, 16, layers=case.layers)
    flags = ["--init", parent, "--batch-tokens=128", "--learning-rate=0.02"]
    run("train", states, "--out", tmp_path / "child", *flags)
    log, child = capsys.readouterr().err, weights(tmp_path / "child")
    assert ("stock SGLang ignores" in log) == ("sliding window" in log) == bool(case.trained_with)
    for kept in {"lm_head.weight", "d2t", "embed_tokens.weight"} & case.tensors.keys():
        assert child[kept].equal(case.tensors[kept])
    before, after = (run("eval", folder, states) for folder in (parent, tmp_path / "child"))
    assert after["accept_length"] > before["accept_length"] + 0.3


def test_fine_tuning_cuts_the_head_again_unless_it_is_the_parents_own(
    tmp_path, teacher, teacher_states, trained, capsys
):
    flags = ["--vocabulary=20", "--max-steps=1", "--learning-rate=1e-9"]
    run("train", teacher_states, "--init", trained, "--out", tmp_path / "child", *flags)
    child = weights(tmp_path / "child")
    token_ids = child["d2t"] + torch.arange(20)
    assert child["lm_head.weight"].equal(weights(teacher)["lm_head.weight"][token_ids])
    assert child["fc.weight"].equal(weights(trained)["fc.weight"])
    assert run("eval", tmp_path / "child", teacher_states)["vocabulary_coverage"] > 0.9

    parent = layouts.write(tmp_path / "parent", *layouts.drafter("SpecForge"))
    assert (
        status("train", teacher_states, "--init", parent, "--out", tmp_path / "other", *flags) == 1
    )
    assert "has a head of its own" in capsys.readouterr().err


def changed(**keys):
    config, tensors = layouts.drafter("SpecForge")
    return config | keys, tensors


def deep():
    case = CASES["speculators-deep"](layouts.drafter)
    return case.config, case.tensors


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        (deep(), "has 2 layers"),
        (changed(quantization_config={"quant_method": "fp8"}), "has quantised weights"),
        (changed(rope_scaling={"type": "dynamic", "factor": 2}), "RoPE of type dynamic"),
        (changed(rope_scaling={"rope_type": "llama3"}), "RoPE settings"),
        (changed(partial_rotary_factor=0.5), "RoPE on a part of each head"),
        (changed(vocab_size=1000), "vocabulary of 1000 tokens"),
        (changed(architectures=["Medusa"]), "not a known EAGLE-3 layout"),
        (changed(eagle_config={layouts.IDS: [1, 2, 5]}), "extract` with --drafter"),
    ],
)
def test_a_drafter_that_cannot_be_run_is_refused(
    tmp_path, teacher_states, capsys, checkpoint, message
):
    parent = layouts.write(tmp_path / "parent", *checkpoint)
    assert status("train", teacher_states, "--init", parent, "--out", tmp_path / "child") == 1
    assert status("eval", parent, teacher_states) == 1
    assert capsys.readouterr().err.count(message) == 2
    assert not (tmp_path / "child").exists()


def test_an_mla_drafter_is_refused(tmp_path, teacher_states, capsys):
    target, drafter = tiny.deepseek(tmp_path)
    assert status("eval", drafter, teacher_states, "--target", target) == 1
    assert "has MLA attention" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--epochs=0"], 2, "--epochs must be at least 1"),
        (["--learning-rate=nan"], 2, "--learning-rate must be at least"),
        (["--warmup=2"], 2, "--warmup must be at most 1"),
        (["--mix=1,2"], 2, "2 numbers, for 1 folders"),
        (["--mix=0"], 2, "not all 0"),
        (["--init=x", "--mlp-width=8"], 2, "drop --mlp-width"),
        (["--copy-heads=4"], 1, "at most 3 copy heads"),
        (["--tp-size=2"], 2, "unrecognized arguments"),
        (["--max-length=3"], 1, "Raise --max-length"),
        (["--learning-rate=1e30"], 1, "Try a lower --learning-rate"),
    ],
)
def test_bad_flags_are_named(tmp_path, teacher_states, capsys, flags, code, message):
    assert status("train", teacher_states, "--out", tmp_path, *flags) == code
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("states/manifest.json", {"layers": [1, 2, 5]}, "Extract both with the same"),
        ("states/manifest.json", {"layers": [1, 2]}, "holds 3 layers"),
        (
            "states/manifest.json",
            {"layers": [1.0, 3.0, 4.0]},
            "must name a model and a list of layers",
        ),
        ("target/config.json", {"hidden_size": 32}, "holds states 64 wide"),
        ("target/config.json", {"vocab_size": 100}, "has 100 tokens"),
        ("target/config.json", {"num_attention_heads": None}, "has no num_attention_heads"),
    ],
)
def test_data_that_do_not_fit_are_refused(
    tmp_path, teacher, teacher_states, capsys, file, change, message
):
    states = shutil.copytree(teacher_states, tmp_path / "states")
    target = shutil.copytree(teacher, tmp_path / "target")
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
    assert (
        status("train", teacher_states, states, "--target", target, "--out", tmp_path / "out") == 1
    )
    assert message in capsys.readouterr().err


@pytest.mark.full
def test_memory_does_not_grow_with_the_data(tmp_path, teacher):
    def peak_megabytes(shards):
        folder = tmp_path / str(shards)
        folder.mkdir()
        writer = StatesWriter(folder, {"model": str(teacher), "layers": layouts.OUTPUTS})
        states = {"layers": torch.randn(1000, 192), "final": torch.randn(1000, 64)}
        for n in range(40 * shards):  # 20 MB a shard
            sample = Sample(n, [n % 300, n // 300] * 495, [70] * 10, truncated=False)
            writer.add(sample, {name: rows.bfloat16() for name, rows in states.items()})
            if n % 40 == 39:
                writer.flush()
        script = "import sys; from sgl_eagle.cli.main import main; assert not main(sys.argv[1:]); "
        script += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        flags = ["drafter", "train", folder, "--out", tmp_path / f"out-{shards}", "--epochs=1"]
        output = subprocess.check_output([sys.executable, "-c", script, *flags], env=environment())
        return int(output.split()[-1]) / 1024

    assert peak_megabytes(10) < peak_megabytes(2) + 40
