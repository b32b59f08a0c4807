"""The drafter's side of the worker: SGLang's, with passes that write only K and V."""

import logging
from typing import Any

from sglang.srt.speculative.eagle_worker_v2 import EagleDraftWorker

from sgl_eagle.speculation.kv_only import obstacle
from sgl_eagle.speculation.picks import DraftPicks

logger = logging.getLogger(__name__)


class DraftWorker(DraftPicks, EagleDraftWorker):
    can_skip_drafts = False

    def alloc_memory_pool(self, *args: Any, **kwargs: Any) -> None:
        super().alloc_memory_pool(*args, **kwargs)
        if reason := obstacle(self.draft_runner):
            logger.info("Undrafted rounds run the whole drafter, because %s.", reason)
        else:
            # On a GPU, SGLang then splits those prefills that are long enough to gain by it.
            self.can_skip_drafts = self.can_split_prefill_draft_extend = True
