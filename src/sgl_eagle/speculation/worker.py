"""The EAGLE worker: SGLang's, with our depth policy driving its runtime-state switching."""

from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.runtime_context import get_spec
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.adaptive_runtime_state import AdaptiveController
from sglang.srt.speculative.eagle_worker_v2 import EAGLEWorkerV2

from sgl_eagle.speculation.policy import ThresholdPolicy


class EagleWorker(EAGLEWorkerV2):
    """Each depth has its own attention backends and CUDA graphs, swapped before a decode step.

    At depth 0 the drafter still reads every new token, so its cache is whole when drafting resumes.
    """

    def __init__(
        self, server_args: ServerArgs, gpu_id: int, nccl_port: int, target_worker: TpModelWorker
    ) -> None:
        super().__init__(server_args, gpu_id, nccl_port, target_worker)
        threshold = get_spec().speculative_disable_batch_threshold
        if threshold is not None:
            policy = ThresholdPolicy(self.speculative_num_steps, threshold)
            self.adaptive_controller = AdaptiveController(self, policy)
