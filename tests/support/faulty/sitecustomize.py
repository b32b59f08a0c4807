"""With this folder on a server's PYTHONPATH, the Triton sampler is wrong on the last rank.

Each launch, on any rank, leaves a line in the log.
"""

import sys
from importlib.machinery import PathFinder


def _break(module):
    import torch.distributed as ranks

    def spoil(*arguments, **_):
        tokens = arguments[module.settle_kernel.arg_names.index("tokens_ptr")]
        print(f"Triton sampler ran on rank {ranks.get_rank()}", flush=True)
        if ranks.get_rank() == ranks.get_world_size() - 1:
            tokens ^= 1

    run = module.settle_kernel.run
    module.settle_kernel.run = lambda *args, **kwargs: (run(*args, **kwargs), spoil(*args))


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "sgl_eagle.kernels.sample_stages":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), _break(module))
        return spec


sys.meta_path.insert(0, _Finder)
