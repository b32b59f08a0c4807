"""SGLang aborts by prefix, so ending `job-1` ends `job-10`. Yet it misses parallel samples."""

from sgl_eagle.patching import (
    InsertAfter,
    InsertBefore,
    Patch,
    Prepend,
    ReplaceExpression,
    ReplaceStatement,
)

MANAGER = "srt/managers/tokenizer_manager.py"
IMPORT = "from sgl_eagle.runtime.api import aborts"

PATCH = Patch(
    purpose="Abort only the request that is named, with its batch and its parallel samples",
    versions="==1.0.1",
    upstream="not submitted",
    edits=(
        # SGLang's Rust front end sends its own aborts, so it keeps the rule it was built for.
        ReplaceExpression(
            file="srt/managers/io_struct.py",
            scope="AbortReq.matches",
            anchor="rid.startswith(self.rid)",
            code="rid.startswith(self.rid) and (rid == self.rid or envs.SGLANG_RUST_SERVER.get())",
        ),
        Prepend(file=MANAGER, code=IMPORT),
        InsertBefore(
            file=MANAGER,
            scope="TokenizerManager.generate_request",
            anchor="obj.normalize_batch_and_arguments()",
            code='given_rid = getattr(obj, "given_rid", obj.rid)',
        ),
        InsertAfter(
            file=MANAGER,
            scope="TokenizerManager.generate_request",
            anchor="request_states = ...",
            code="aborts.record_members(self, obj, given_rid, request_states)",
        ),
        # Scoring expands its id itself.
        InsertBefore(
            file="srt/managers/tokenizer_manager_score_mixin.py",
            anchor="results = await self.generate_request(batch_request, request).__anext__()",
            code="batch_request.given_rid = rid",
        ),
        # An abort may come while the prompt is prefilled, before its samples exist.
        InsertAfter(
            file=MANAGER,
            scope="TokenizerManager._handle_batch_request",
            anchor="tokenized_obj.time_stats = state.time_stats",
            code="state.abort_sent = request_states[objs[i].rid].abort_sent",
        ),
        ReplaceStatement(
            file="srt/entrypoints/http_server.py",
            scope="abort_request",
            anchor="_global_state.tokenizer_manager.abort_request(...)",
            code=f"""
                {IMPORT}

                aborts.abort_with_members(_global_state.tokenizer_manager, obj.rid, obj.abort_all)
            """,
        ),
        InsertAfter(
            file="srt/managers/multi_tokenizer_mixin.py",
            anchor="self.pending_aborts.record(recv_obj.rid)",
            code=f"""
                {IMPORT}

                aborts.tell_every_worker(self, recv_obj)
            """,
        ),
        Prepend(
            file=MANAGER,
            scope="TokenizerManager._handle_abort_req",
            code="""
                if recv_obj.from_non_owner:
                    aborts.abort_members(self, recv_obj.rid)
                    return
            """,
        ),
        ReplaceStatement(
            file=MANAGER,
            scope="TokenizerManager.create_abort_task",
            anchor="rids = ...",
            code="aborts.abort_abandoned(self, obj)",
        ),
        ReplaceStatement(
            file=MANAGER,
            scope="TokenizerManager.create_abort_task",
            anchor="for rid in rids: ...",
            code="pass",
        ),
    ),
)
