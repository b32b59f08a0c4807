"""SGLang loads the target's checkpoint into the drafter too, and recaptures one depth's graphs."""

from sgl_eagle.patching import Patch, Prepend

UPDATER = "srt/managers/scheduler_components/weight_updater.py"

PATCH = Patch(
    purpose="Refuse a weight update that would leave old and new weights mixed",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted",
    edits=(
        Prepend(
            versions=">=1",
            file=UPDATER,
            scope="SchedulerWeightUpdaterManager._weight_update_error",
            code="""
                from sgl_eagle.runtime.weight_updates import refusal

                if error := refusal(selector):
                    return error
            """,
        ),
        Prepend(
            file=UPDATER,
            scope="SchedulerWeightUpdaterManager.update_weights_from_disk",
            code="""
                from sgl_eagle.runtime.weight_updates import refusal

                if error := refusal("all", recv_req.recapture_cuda_graph):
                    return UpdateWeightFromDiskReqOutput(success=False, message=error)
            """,
        ),
    ),
)
