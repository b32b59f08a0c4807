"""Each depth's attention backends allocate for every mode and token: 18 GiB a GPU for Kimi-K2.5.

Let the depths share their buffers, and let a backend allocate only for the mode that it serves.
"""

from sgl_eagle.patching import (
    InsertBefore,
    Patch,
    Prepend,
    ReplaceExpression,
    ReplaceStatement,
)
from sgl_eagle.patching.edits import Edit

IMPORT = "from sgl_eagle.runtime.speculation import graph_buffers"
FA3 = "srt/layers/attention/flashattention_backend.py"
FA3_SCOPE = "FlashAttentionBackend.init_cuda_graph_state"
PAGES = "torch.zeros(max_bs, self.max_num_pages, ...)"


def _runner(file: str, name: str, backend: str) -> tuple[Edit, ...]:
    call = f"self.{backend}.init_cuda_graph_state(...)"
    path, scope = f"srt/{file}_cuda_graph_runner.py", f"{name}.__init__"
    code = f"graph_buffers.init_graph_state(self, self.{backend})"
    return (
        InsertBefore(file=path, scope=scope, anchor=call, code=IMPORT),
        ReplaceStatement(file=path, scope=scope, anchor=call, code=code),
    )


def _backend(file: str, name: str, replacements: dict[str, str]) -> tuple[Edit, ...]:
    path, scope = f"srt/layers/attention/{file}.py", name
    if name[0].isupper():
        scope += ".init_cuda_graph_state"
    return (
        Prepend(file=path, scope=scope, code=IMPORT),
        *(
            ReplaceExpression(file=path, scope=scope, anchor=anchor, code=code)
            for anchor, code in replacements.items()
        ),
    )


def _scratch(name: str, shape: str) -> dict[str, str]:
    code = f'graph_buffers.shared(None, "{name}", ({shape}), torch.float32, self.device)'
    return {f"torch.zeros(({shape}), ...)": code}


def _kv_indices(asked: str, rows: str, dtype: str, device: str) -> dict[str, str]:
    arguments = f'self, "kv_indices", {rows}, self.max_kv_len, torch.{dtype}, {device}'
    return {f"torch.zeros({asked}, ...)": f"graph_buffers.kv_table({arguments}).flatten()"}


def _step_indices(dtype: str, device: str) -> dict[str, str]:
    shape = "(self.speculative_num_steps, kv_indices_width)"
    code = f'graph_buffers.shared(self, "kv_indices", {shape}, torch.{dtype}, {device})'
    return {f"torch.zeros({shape}, ...)": code}


def _page_table(name: str) -> str:
    return (
        f'graph_buffers.kv_table(self, "{name}", max_bs, self.max_num_pages, torch.int32, '
        "self.device)"
    )


PATCH = Patch(
    purpose="Share attention buffers between depths, and allocate none that is not read",
    versions="==1.0.1",
    upstream="not submitted",
    edits=(
        *_runner("model_executor/runner/decode", "DecodeCudaGraphRunner", "attn_backend"),
        *_runner("speculative/eagle_draft", "EAGLEDraftCudaGraphRunner", "draft_attn_backend"),
        *_runner(
            "speculative/eagle_draft_extend",
            "EAGLEDraftExtendCudaGraphRunner",
            "draft_extend_attn_backend",
        ),
        # FlashInfer's workspace is scratch for one call. The target and the drafter share it too.
        ReplaceExpression(
            file="srt/speculative/eagle_worker_v2.py",
            scope="EAGLEWorkerV2.build_adaptive_runtime_state",
            anchor="target_model_runner._get_attention_backend(init_new_workspace=True)",
            code="target_model_runner._get_attention_backend()",
        ),
        *_backend(
            "verify_mask",
            "maybe_create_verify_mask",
            {
                "not num_draft_tokens": "not num_draft_tokens or not graph_buffers.may_verify()",
                "torch.zeros(tree_mask_numel(...), ...)": """graph_buffers.verify_mask(
                    lambda bs, width: tree_mask_numel(mode, bs, width, max_kv_len),
                    max_bs, num_draft_tokens, dtype, device)""",
            },
        ),
        *_backend(
            "triton_backend",
            "TritonAttnBackend",
            {
                "self.runs_decode": "self.runs_decode and graph_buffers.may_decode()",
                **_scratch(
                    "splits", "decode_tokens, self.num_head, self.max_kv_splits, self.v_head_dim"
                ),
                **_scratch(
                    "lean", "self.lean_total_programs, self.lean_block_m, self.lean_v_head_dim"
                ),
                **_kv_indices("rail_tokens * ...", "rail_tokens", "int64", "self.device"),
            },
        ),
        *_backend(
            "triton_backend", "TritonMultiStepDraftBackend", _step_indices("int64", "self.device")
        ),
        *_backend(
            "flashinfer_backend",
            "FlashInferAttnBackend",
            {
                **_kv_indices("(max_num_tokens * ...,)", "max_num_tokens", "int32", '"cuda"'),
                "torch.zeros(max_num_tokens * self.max_kv_len, ...)": (
                    'graph_buffers.token_mask(self, max_num_tokens, self.max_kv_len, "cuda")'
                ),
            },
        ),
        *_backend(
            "flashinfer_backend",
            "FlashInferMultiStepDraftBackend",
            _step_indices("int32", '"cuda"'),
        ),
        *_backend(
            "flashinfer_mla_backend",
            "FlashInferMLAAttnBackend",
            _kv_indices("(max_bs * ...,)", "max_bs", "int32", '"cuda"'),
        ),
        *_backend(
            "flashinfer_mla_backend",
            "FlashInferMLAMultiStepDraftBackend",
            _step_indices("int32", '"cuda"'),
        ),
        # Its graphs read a table of pages, and never its base class's table of slots.
        *_backend(
            "trtllm_mla_backend",
            "TRTLLMMLABackend",
            {"kv_indices_buf": "graph_buffers.unread(kv_indices_buf, self.device)"},
        ),
        *_backend(
            "dsa_backend",
            "DeepseekSparseAttnBackend",
            {
                # A plain decode step does without the table of slots, at depth 0 too.
                "not self.speculative_num_draft_tokens": (
                    "not self.speculative_num_draft_tokens or graph_buffers.decodes_plainly()"
                ),
                "torch.zeros(max_num_tokens, self.max_kv_len, ...)": (
                    "graph_buffers.sparse_slots(self, max_num_tokens, self.max_kv_len, self.device)"
                ),
            },
        ),
        # It keeps a page table for each mode. As it serves one mode, they can be the same table.
        Prepend(file=FA3, scope=FA3_SCOPE, code=IMPORT),
        *(
            ReplaceStatement(
                file=FA3,
                scope=FA3_SCOPE,
                anchor=f'self.{mode}_metadata["swa_page_table"] = ...',
                code=f'self.{mode}_metadata["swa_page_table"] = {_page_table("window pages")}',
            )
            for mode in ("decode_cuda_graph", "target_verify", "draft_extend")
        ),
        ReplaceExpression(
            file=FA3, scope=FA3_SCOPE, anchor=PAGES, code=_page_table("pages"), count=4
        ),
    ),
)
