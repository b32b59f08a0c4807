"""`sgl-eagle bench kernels` from a checkout, with nothing installed but torch and Triton.

python benchmarks/bench_kernels.py --help
"""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main() -> int:
    # Putting the root itself on the path would hide Hugging Face's `kernels` from SGLang.
    sys.path.insert(0, str(ROOT / "src"))
    spec = importlib.util.spec_from_file_location("sgl_eagle.kernels", ROOT / "kernels/__init__.py")
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)

    from sgl_eagle.cli.bench_kernels import run
    from sgl_eagle.common.console import say
    from sgl_eagle.common.errors import SglEagleError

    try:
        return run(sys.argv[1:])
    except SglEagleError as error:
        say(f"error: {error}")
        return error.exit_code
    except ModuleNotFoundError as error:
        say(f"error: {error}. This needs torch and Triton 3.6 or newer.")
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
