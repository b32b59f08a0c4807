"""Is this machine fit to serve? The checks download, build and change nothing."""

from sgl_eagle.doctor.diagnosis import Diagnosis
from sgl_eagle.doctor.gpus import diagnose_gpus
from sgl_eagle.doctor.patches import diagnose_patches
from sgl_eagle.doctor.software import detect_software, diagnose_software
from sgl_eagle.doctor.storage import diagnose_storage
from sgl_eagle.launch.hardware import detect_hardware


def diagnose(sglang: str | None = None) -> list[Diagnosis]:
    hardware = detect_hardware()
    software = detect_software(hardware)
    return [
        *diagnose_gpus(hardware, software),
        *diagnose_software(hardware, software),
        *diagnose_patches(sglang),
        *diagnose_storage(hardware),
    ]
