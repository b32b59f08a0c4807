"""SGLang's layers fall back to many small torch operations on a CPU without AMX."""

from sgl_eagle.patching import Append, InsertBefore, Patch, Prepend

PATCH = Patch(
    purpose="On a CPU, pre-pack weights, and run GEMMs, norms, RoPE and KV writes as kernels",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted; upstream packs only for Intel AMX",
    edits=(
        *Append(
            file="srt/model_executor/model_runner.py",
            scope="ModelRunner._prepare_loaded_model",
            code="""
                if self.device == "cpu":
                    from sgl_eagle.runtime.cpu.layers import prepare_model

                    prepare_model(self.model, self.is_draft_worker)
            """,
        ).before("1", scope="ModelRunner.initialize"),
        *InsertBefore(
            file="srt/layers/logits_processor.py",
            scope="LogitsProcessor._compute_lm_head",
            anchor="lhs = hidden_states.to(lm_head.weight.dtype)",
            code="""
                if hidden_states.is_cpu:
                    from sgl_eagle.runtime.cpu.linear import head_logits

                    return head_logits(self, hidden_states, lm_head)
            """,
        ).before("1", anchor="logits = torch.matmul(hidden_states.to(lm_head.weight.dtype), ...)"),
        Prepend(
            versions=">=1",
            file="kernels/ops/sampling/__init__.py",
            scope="argmax",
            code="""
                from sglang.srt.utils import is_cpu

                if is_cpu():
                    from sgl_eagle.runtime.cpu.layers import argmax

                    return argmax(logits)
            """,
        ),
        InsertBefore(
            file="srt/mem_cache/memory_pool.py",
            scope="MHATokenToKVPool._store_kv_layer",
            anchor="_set_kv_buffer_impl(...)",
            code="""
                if self.device == "cpu":
                    from sgl_eagle.runtime.cpu.layers import store_kv

                    if store_kv(cache_k, cache_v, k_cache, v_cache, loc):
                        return
            """,
            versions=">=1",
        ),
    ),
)
