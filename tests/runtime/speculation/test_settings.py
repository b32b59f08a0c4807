"""Flags, through the patched SGLang's real parser and argument resolution."""

import json
import subprocess
import sys

import pytest

from sgl_eagle.launch.options import _consumed, _observed

THRESHOLD = "--speculative-disable-batch-threshold"
RESOLVE = """
import argparse, json, sys
from sglang.srt.server_args import ServerArgs, prepare_server_args

def resolve(flags):
    try:
        arguments = prepare_server_args(flags)
        arguments.resolve_once()
        return arguments.resolved_dict()
    except ValueError as error:
        return str(error)

parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
flags = {name: action.option_strings for name, action in parser._option_string_actions.items()}
print(json.dumps([flags, [resolve(case) for case in json.loads(sys.argv[1])]], default=str))
"""
SHAPES = {
    "": (3, 1, 4),
    "--speculative-num-steps 5": (5, 1, 6),
    "--speculative-num-draft-tokens 3": (2, 1, 3),
    "--speculative-eagle-topk 4": (3, 4, 13),
    "--speculative-num-steps 5 --speculative-eagle-topk 4 --speculative-num-draft-tokens 8": (
        5,
        4,
        8,
    ),
    f"--speculative-num-steps 6 {THRESHOLD} 0": (6, 1, 7),
    "--speculative-adaptive --eagle-worker stock": (3, 1, 4),
}
# The mode that results, and the depths that get a runtime state.
MODES = {
    "--log-level info": ("auto", [0, 1, 2, 3, 7, 15]),
    "--eagle-copy-drafts off": ("auto", [0, 1, 2, 3]),
    "--speculative-num-steps 3 --speculative-num-draft-tokens 10": ("auto", [0, 1, 2, 3, 7, 9]),
    "--speculative-num-draft-tokens 4": ("auto", [0, 1, 2, 3]),
    "--eagle-speculation auto --speculative-num-steps 4": ("auto", [0, 1, 2, 3, 4, 7, 15]),
    "--eagle-speculation on": ("on", None),
    f"--eagle-speculation on {THRESHOLD} 8": ("on", [0, 3]),
    "--speculative-algorithm EAGLE": ("on", None),  # Not known to switch, unlike an MTP head.
    "--speculative-eagle-topk 2": (None, None),
    "--tp-size 2 --attn-dp-size 2": (None, None),
    "--eagle-worker stock": (None, None),
}
BUDGET = "--eagle-memory-budget 0.025"
# Whether the budget sets the threshold or the request limit, and what the user's become.
BUDGETS = {
    BUDGET: ("budget", None),
    f"{BUDGET} --eagle-speculation on": ("budget", None),
    f"{BUDGET} {THRESHOLD} 2": (2, None),
    f"{BUDGET} {THRESHOLD} 4000": ("budget", None),
    f"{BUDGET} --max-running-requests 2": (None, 2),
    f"{BUDGET} --speculative-eagle-topk 2": (None, "budget"),
    f"{BUDGET} --eagle-worker stock": (None, "budget"),
    f"{BUDGET} --speculative-adaptive": (None, "budget"),
    f"{BUDGET} --eagle-worker stock --max-running-requests 4000": (None, 4000),
}
REFUSALS = {
    f"{THRESHOLD} 4 --speculative-eagle-topk 2": "draft trees",
    f"{THRESHOLD} 4 --tp-size 2 --attn-dp-size 2": "attention DP",
    f"{THRESHOLD} 4 --eagle-worker stock": "--worker stock",
    f"{THRESHOLD} 4 --speculative-adaptive": "--speculative-adaptive",
    "--eagle-speculation auto --speculative-eagle-topk 2": "auto would have no effect with draft",
    "--eagle-speculation auto --tp-size 2 --attn-dp-size 2": "attention DP",
    "--eagle-speculation auto --enable-lora": "LoRA",
    "--eagle-copy-drafts on --speculative-eagle-topk 2": "cannot run with draft trees",
    "--eagle-copy-drafts on --eagle-worker stock": "cannot run with --worker stock",
    "--speculative-algorithm COPY": "--drafter copy cannot run with a draft model",
    "--eagle-memory-budget 0": "cannot be 0",
    "--eagle-memory-budget nan": "cannot be nan",
    "--eagle-memory-budget 1e-6": "Drafting for one request takes",
    f"{THRESHOLD} -1": "cannot be -1",
    "--speculative-num-steps 0": "at least 1",
    "--speculative-eagle-topk 2 --speculative-num-draft-tokens 40": "needs 4 to 11",
    "--speculative-use-rejection-sampling": "--speculative-use-rejection-sampling changes",
    "--speculative-accept-threshold-acc 0.5": "--speculative-accept-threshold-acc changes",
    "--speculative-algorithm NGRAM": "NGRAM needs a GPU",
    "--attention-backend flashinfer": "flashinfer does not run on the CPU",
    "--eagle-kernels triton": "TRITON_INTERPRET=1",
    "--grammar-backend outlines": "outlines",
}


@pytest.fixture(scope="module")
def sglang(tiny_llama, fork_server, forked_servers):
    """SGLang's flags, and what each case resolves to."""
    target, drafter = map(str, tiny_llama)
    base = ["--model-path", target, "--speculative-draft-model-path", drafter]
    cases = [*SHAPES, *MODES, *BUDGETS, *REFUSALS]
    lines = [[*base, "--speculative-algorithm", "EAGLE3", *case.split()] for case in cases]
    result = subprocess.run(
        [sys.executable, "-c", RESOLVE, json.dumps(lines)],
        env=fork_server.environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    flags, results = json.loads(result.stdout.splitlines()[-1])
    return flags, dict(zip(cases, results, strict=True))


@pytest.mark.parametrize("case", SHAPES)
def test_what_is_left_out_gets_a_default(sglang, case):
    resolved = sglang[1][case]
    names = ("num_steps", "eagle_topk", "num_draft_tokens")
    assert tuple(resolved[f"speculative_{name}"] for name in names) == SHAPES[case]
    assert resolved["max_running_requests"] is None


@pytest.mark.parametrize("case", MODES)
def test_the_depth_tunes_itself_wherever_it_can(sglang, case):
    resolved, (mode, depths) = sglang[1][case], MODES[case]
    assert resolved["eagle_speculation"] == mode
    assert resolved["speculative_adaptive"] == (depths is not None)
    cannot_copy = any(word in case for word in ("topk", "stock", "copy-drafts off"))
    assert resolved["eagle_copy_drafts"] == ("off" if cannot_copy else "on")
    if depths:
        table = json.loads(resolved["speculative_adaptive_config"])
        assert table == {"1": {"candidate_steps": depths}}


@pytest.mark.parametrize("case", BUDGETS)
def test_a_budget_bounds_the_drafted_batch_or_else_the_requests(sglang, case):
    resolved = sglang[1][case]
    found = resolved["speculative_disable_batch_threshold"], resolved["max_running_requests"]
    for value, expected in zip(found, BUDGETS[case], strict=True):
        assert 2 < value < 4000 if expected == "budget" else value == expected
    if found[0] is not None:
        assert 0 in json.loads(resolved["speculative_adaptive_config"])["1"]["candidate_steps"]


@pytest.mark.parametrize("case", REFUSALS)
def test_what_cannot_work_is_refused_by_name(sglang, case):
    message = sglang[1][case]
    assert isinstance(message, str)
    assert REFUSALS[case] in message


def test_no_flag_of_sglangs_is_taken_for_an_abbreviation_of_one_that_serve_reads(sglang):
    flags, _ = sglang
    read = {*_consumed()._option_string_actions, *_observed()._option_string_actions}
    for flag in set(flags) - read:
        assert not any(name.startswith(flag) for name in read), flag
        assert read.isdisjoint(flags[flag]), f"serve misses the spelling {flag}"
