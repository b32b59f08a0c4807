"""SGLang wants a NUMA node for each CPU rank, and NCCL between them. Use any cores, and gloo."""

from sgl_eagle.patching import Patch, ReplaceExpression, ReplaceStatement

PATCH = Patch(
    purpose="Run --tp-size N on any CPU",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted",
    edits=(
        ReplaceStatement(
            file="srt/distributed/bootstrap.py",
            anchor="local_omp_cpuid = _bind_threads_if_cpu(device=device)",
            code="pass",
        ),
        ReplaceStatement(
            file="srt/distributed/bootstrap.py",
            anchor="_init_cpu_threads_env(...)",
            code="""
                from sgl_eagle.runtime.cpu.ranks import init_rank

                init_rank(dist_init_method)
            """,
        ),
        # No rank is bound to a NUMA node, so memory is not split by them, and lscpu is not needed.
        ReplaceExpression(
            file="srt/utils/device.py", anchor="len(get_cpu_ids_by_node())", code="1", count=2
        ),
        ReplaceExpression(
            file="srt/distributed/parallel_state.py",
            scope="GroupCoordinator.__init__",
            anchor="use_pynccl and self.world_size > 1",
            code='use_pynccl and self.world_size > 1 and self.device.type != "cpu"',
        ),
    ),
)
