"""`--drafter copy` as one of SGLang's plugin algorithms. Every process imports this module."""

from typing import Any

from sglang.srt.speculative.spec_registry import CustomSpecAlgo, register_algorithm

from sgl_eagle.common.draft_shape import COPY_ALGORITHM


class _CopyAlgorithm(CustomSpecAlgo):
    def is_standalone(self) -> bool:
        """That is SGLang's name for EAGLE's verify without the target's hidden states."""
        return True

    def has_draft_model(self) -> bool:
        return False

    def has_draft_kv(self) -> bool:
        return False

    def supports_mixed_chunk(self) -> bool:
        return True

    def supports_sampling_barrier(self) -> bool:
        return True

    def resolve_max_speculative_num_draft_tokens(self, server_args: Any) -> int | None:
        from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

        return SpeculativeAlgorithm.EAGLE.resolve_max_speculative_num_draft_tokens(server_args)


def _worker_class(_: Any) -> type:
    from sgl_eagle.runtime.speculation.copying.worker import CopyWorker

    return CopyWorker


def register_copy_algorithm() -> None:
    register_algorithm(COPY_ALGORITHM, supports_overlap=True, spec_class=_CopyAlgorithm)(
        _worker_class
    )
