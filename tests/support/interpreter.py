"""Makes Triton's interpreter several times faster on kernels that call other Triton functions."""

from triton.runtime import interpreter


def patch_language_once_per_launch():
    """The interpreter swaps in its own `triton.language` at every call of a Triton function.

    That takes most of its time. What it swaps depends only on the function's module, and stays
    until the launch ends, so once for each module and launch has the same effect.
    """
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
