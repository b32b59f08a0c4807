"""A kernel that is wrong on one rank is turned off on all, with and without speculation."""

from pathlib import Path

import pytest

from support import tiny
from support.reference import Reference
from support.servers import serve

INTERPRETED = {
    "PYTHONPATH": str(Path(tiny.__file__).with_name("launches")),
    "TRITON_INTERPRET": "1",
}
FAULTY = {**INTERPRETED, "SPOIL_SAMPLER": "1"}
LAUNCHED = "Launched "


@pytest.mark.full
@pytest.mark.parametrize(("ranks", "drafts"), [(2, True), (1, False)])
def test_a_wrong_kernel_falls_back_to_torch(tmp_path, tiny_llama, ranks, drafts):
    target, drafter = tiny.deepseek(tmp_path) if drafts else tiny_llama
    flags = ["--kernels", "triton", "--tp-size", ranks, *["--drafter", drafter] * drafts]
    flags += ["--copy-drafts", "off"]  # Its kernel is checked apart, and would go on running.
    with serve(tmp_path, target, *flags, env=FAULTY, gpus=0) as server:
        assert server.log.count("TRITON KERNELS ARE OFF") == ranks
        assert server.log.count(f"rank {ranks - 1}: sample differs from its reference") == ranks
        assert ranks == 1 or "rank 0: " not in server.log
        launches = server.log.count(LAUNCHED)
        prompt, sampling = [5, 6, 7], {"temperature": 4.0, "top_p": 0.8, "sampling_seed": 1}
        output = server.generate(prompt, 16, ignore_eos=True, **sampling)["output_ids"]
        assert output == Reference(target).draws(prompt, output, **sampling)
        assert server.log.count(LAUNCHED) == launches > 0


@pytest.mark.full
@pytest.mark.parametrize(("ranks", "drafts"), [(2, True), (1, False)])
def test_a_wrong_copy_kernel_turns_copying_off_and_nothing_else(
    tmp_path, tiny_llama, ranks, drafts
):
    target, drafter = tiny_llama
    flags = ["--kernels", "triton", "--tp-size", ranks, "--drafter", drafter if drafts else "copy"]
    faulty = {**INTERPRETED, "SPOIL_COPIES": "1"}
    with serve(tmp_path, target, *flags, env=faulty, gpus=0) as server:
        assert server.log.count("COPY DRAFTS ARE OFF") == ranks
        assert "TRITON KERNELS ARE OFF" not in server.log
        started, prompt = len(server.log), tiny.LIVELY * 5
        Reference(target).assert_greedy(prompt, server.generate(prompt, 16, ignore_eos=True))
        assert LAUNCHED + "search_suffix_kernel" not in server.log[started:]
        counts = server.speculation()
        assert counts["by_source"]["copy"]["proposed"] == 0
        assert (counts["by_source"]["drafter"]["proposed"] > 0) == drafts
