"""SGLang reports a request's proposed drafts as rounds times the depth at start.

That is wrong once the depth changes, so count them and carry the count beside the accepted ones.
"""

from sgl_eagle.patching import AddArgument, Append, InsertAfter, Patch

STREAMER = "srt/managers/scheduler_components/output_streamer.py"
FIELD = "spec_num_proposed_drafts: Optional[List[int]] = None"

PATCH = Patch(
    purpose="Report the drafts that were really proposed for each request",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted",
    edits=(
        InsertAfter(
            file="srt/managers/req.py",
            scope="Req.__init__",
            anchor="self.spec_verify_ct = 0",
            code="self.spec_num_proposed_drafts = 0",
        ),
        *InsertAfter(
            file="srt/managers/scheduler_components/batch_result_processor.py",
            anchor="_record_spec_verify(...)",
            code="""
                width = result.speculative_num_draft_tokens or result.speculative_output_stride
                req.spec_num_proposed_drafts += width - 1
            """,
            count=2,
        ).before("1", anchor="req.spec_verify_ct += 1", count=1),
        InsertAfter(
            file=STREAMER,
            anchor="spec_verify_ct: list = field(default_factory=list)",
            code="spec_num_proposed_drafts: list = field(default_factory=list)",
        ),
        InsertAfter(
            file=STREAMER,
            anchor="self.spec_verify_ct.append(req.spec_verify_ct)",
            code="self.spec_num_proposed_drafts.append(req.spec_num_proposed_drafts)",
        ),
        AddArgument(
            file=STREAMER,
            anchor="BatchTokenIDOutput(...)",
            code="spec_num_proposed_drafts=self.spec_num_proposed_drafts",
        ),
        InsertAfter(
            versions=">=1",
            file=STREAMER,
            anchor="populate_spec_info(...)",
            code="""
                from sgl_eagle.runtime.speculation.metrics import correct_proposed_drafts

                correct_proposed_drafts(stats, req.spec_num_proposed_drafts)
            """,
        ),
        Append(file="srt/managers/io_struct.py", scope="BatchTokenIDOutput", code=FIELD),
        Append(file="srt/managers/io_struct.py", scope="BatchStrOutput", code=FIELD),
        AddArgument(
            file="srt/managers/detokenizer_manager.py",
            anchor="BatchStrOutput(...)",
            code="spec_num_proposed_drafts=recv_obj.spec_num_proposed_drafts",
        ),
        *InsertAfter(
            file="srt/managers/tokenizer_manager.py",
            anchor="populate_spec_info(...)",
            code="""
                from sgl_eagle.runtime.speculation.metrics import correct_proposed_drafts

                correct_proposed_drafts(meta_info, row("spec_num_proposed_drafts"))
            """,
        ).before(
            "1",
            anchor='meta_info["spec_verify_ct"] = recv_obj.spec_verify_ct[i]',
            code="""
                from sgl_eagle.runtime.speculation.metrics import correct_proposed_drafts

                correct_proposed_drafts(meta_info, recv_obj.spec_num_proposed_drafts[i])
            """,
        ),
        # With several tokenizer workers, 0.5.23 splits a batch's output field by field.
        *(
            AddArgument(
                versions="<1",
                file="srt/managers/multi_tokenizer_mixin.py",
                anchor=f"{output}(...)",
                code="spec_num_proposed_drafts="
                '_extract_field_by_index(output, "spec_num_proposed_drafts", i)',
            )
            for output in ("BatchTokenIDOutput", "BatchStrOutput")
        ),
    ),
)
