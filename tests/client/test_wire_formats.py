"""Reading the wire formats of SGLang and vLLM."""

import pytest

from sgl_eagle.client.metrics import read_metrics
from sgl_eagle.client.replies import (
    OUT_OF_TIME,
    DraftCounts,
    Reply,
    read_meta_info,
    read_stream,
    read_whole,
)


def delta(finish=None, ids=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish, "token_ids": ids}]}


def test_a_whole_reply_of_sglang():
    message = {"content": "a", "reasoning_content": "r"}
    spec = {"spec_verify_ct": 2, "spec_num_proposed_drafts": 6, "spec_num_correct_drafts": 1}
    body = {
        "choices": [{"message": message, "finish_reason": "length"}],
        "usage": {"completion_tokens": 4},
        "sglext": {"output_ids": [[1, 2, 3, 4]], "spec_tokens_details": spec},
    }
    drafts = DraftCounts(rounds=2, tokens=3, proposed=6, accepted=1)
    assert read_whole(body) == Reply(
        "a", {"reasoning_content": "r"}, "length", (1, 2, 3, 4), drafts
    )


def test_meta_info_leaves_out_the_prefills_token_and_may_lack_rounds():
    def counts(**meta):
        return read_meta_info({"choices": [{"meta_info": meta}]})

    assert counts(completion_tokens=9, spec_verify_ct=4) == DraftCounts(rounds=4, tokens=8)
    assert counts(completion_tokens=9) == DraftCounts(rounds=0, tokens=8)


def test_a_stream_of_vllm():
    events = [
        delta(role="assistant", content=""),
        delta(ids=[1], reasoning="r"),
        delta(ids=[2, 3], reasoning="s", content=None),
        delta("stop", [4], content="a"),
        {"choices": [], "usage": {"completion_tokens": 4}},
    ]
    assert read_stream(events) == Reply("a", {"reasoning": "rs"}, "stop", (1, 2, 3, 4))
    assert read_stream(events[:2], complete=False) == Reply(
        "", {"reasoning": "r"}, OUT_OF_TIME, (1,)
    )


def test_an_empty_think_block_is_not_reasoning():
    assert read_stream([delta(reasoning="\n\n"), delta("stop", content="a")]) == Reply("a")


def test_content_that_is_not_text_is_refused():
    with pytest.raises(TypeError, match="is not text"):
        read_whole({"choices": [{"message": {"content": 5}}]})


def test_the_counters_of_vllm_are_summed_over_engines_and_subtracted():
    def metrics(scale):
        counts = {"drafts": 10, "draft_tokens": 30, "accepted_tokens": 15}
        lines = []
        for name, count in {**counts, "accepted_tokens_per_pos": 9}.items():
            stem = f"vllm:spec_decode_num_{name}"
            lines.append(f"# TYPE {stem}_total counter")
            lines += [f'{stem}_total{{engine="{n}"}} {count * scale}.0' for n in (0, 1)]
            lines += [f"# TYPE {stem}_created gauge", f'{stem}_created{{engine="0"}} 1.7e+09']
        return read_metrics("\n".join(lines))

    assert metrics(5).plus(metrics(4), -1) == DraftCounts(
        rounds=20, tokens=50, proposed=60, accepted=30
    )
