"""Diagnose the GPUs, their driver and the links between them. Pure."""

from collections.abc import Iterator

from sgl_eagle.doctor.diagnosis import Diagnosis
from sgl_eagle.doctor.software import Software
from sgl_eagle.launch.hardware import Hardware, Link
from sgl_eagle.launch.nodes import node_name
from sgl_eagle.launch.preflight import describe_driver, driver_fix, torch_fix

GIB = 2**30


def _devices(hardware: Hardware) -> Iterator[Diagnosis]:
    gpus = hardware.gpus
    sizes = " and ".join(dict.fromkeys(f"{gpu.memory / GIB:.0f}" for gpu in gpus))
    found = f"{hardware.describe_gpus()}, {sizes} GiB each"
    if len({(gpu.sm, round(gpu.memory / GIB)) for gpu in gpus}) > 1:
        yield Diagnosis("GPUs", found, "warn", "Choose GPUs of one kind with CUDA_VISIBLE_DEVICES.")
    else:
        name = node_name(hardware)
        yield Diagnosis("GPUs", found if " " in name else f"{found} (--hardware {name})")
    capability = ", ".join(dict.fromkeys(f"sm_{gpu.sm}" if gpu.sm else "unknown" for gpu in gpus))
    if any(0 < gpu.sm < 75 for gpu in gpus):
        fix = "SGLang needs sm_75 or newer. Use another GPU, or serve with --device cpu."
        yield Diagnosis("capability", capability, "fail", fix)
    else:
        yield Diagnosis("capability", capability)
    if busy := [f"{gpu.used / GIB:.0f}" for gpu in gpus if gpu.used > 0.1 * gpu.memory]:
        found = f"{len(busy)} of {len(gpus)} GPUs are in use ({', '.join(busy)} GiB)"
        fix = "Stop what nvidia-smi lists, or choose other GPUs with CUDA_VISIBLE_DEVICES."
        yield Diagnosis("GPU memory", found, "warn", fix)


def _driver(hardware: Hardware, software: Software) -> Diagnosis:
    found = describe_driver(hardware, software.torch_cuda)
    if fix := torch_fix(hardware, software.torch_cuda):
        return Diagnosis("driver", found, "fail", fix)
    # A kernel that ran outweighs the versions.
    if software.cuda_error is None:
        return Diagnosis("driver", f"{found}, and ran a kernel on each GPU")
    fix = "Check that nvidia-smi works, and that the GPUs are free and in the default compute mode."
    if "802" in software.cuda_error:  # CUDA's error 802 is "system not yet initialized".
        fix = "Start the service nvidia-fabricmanager, in the driver's version."
    fix = driver_fix(hardware, software.torch_cuda) or fix
    return Diagnosis("driver", f"{found}, and could not run: {software.cuda_error}", "fail", fix)


def _interconnect(link: Link) -> Diagnosis:
    if link is Link.HOST:
        return Diagnosis(
            "interconnect",
            f"{link}: tensor parallelism will be slow",
            "warn",
            "Look at `nvidia-smi topo -p2p w`. Turn off ACS and the IOMMU's translation in the "
            "firmware, or keep a server on GPUs that reach each other.",
        )
    advice = ". If a start hangs in NCCL, set NCCL_P2P_DISABLE=1" if link is Link.PCIE else ""
    return Diagnosis("interconnect", f"{link}{advice}")


def diagnose_gpus(hardware: Hardware, software: Software) -> Iterator[Diagnosis]:
    if hardware.fault:
        found, _, fix = hardware.fault.partition(". ")
        outcome = "starts only with --device cpu" if hardware.gpu_unopened else "would use the CPU"
        yield Diagnosis("GPUs", f"{found}, so `serve` {outcome}", "fail", fix)
    elif not hardware.gpus and hardware.cuda_packages:
        found = "none, though the CUDA packages are installed. `serve` would use the CPU"
        yield Diagnosis("GPUs", found, "warn", "In Docker, pass --gpus all.")
    elif not hardware.gpus:
        yield Diagnosis("GPUs", "none. `serve` uses the CPU")
    else:
        yield from _devices(hardware)
        yield _driver(hardware, software)
        if hardware.link:
            yield _interconnect(hardware.link)
