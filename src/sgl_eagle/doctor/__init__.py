"""Is this machine fit to serve? It is looked at and left as it is."""

from sgl_eagle.doctor.diagnosis import Diagnosis
from sgl_eagle.doctor.gpus import judge_gpus
from sgl_eagle.doctor.patches import judge_patches
from sgl_eagle.doctor.software import judge_software, survey_software
from sgl_eagle.doctor.storage import judge_storage
from sgl_eagle.launch.hardware import detect_hardware


def examine(sglang: str | None = None) -> list[Diagnosis]:
    hardware = detect_hardware()
    software = survey_software(hardware)
    return [
        *judge_gpus(hardware, software),
        *judge_software(hardware, software),
        *judge_patches(sglang),
        *judge_storage(hardware),
    ]
