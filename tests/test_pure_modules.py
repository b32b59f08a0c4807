"""Pure cores that share a package with other code. The import contracts cover whole packages."""

import grimp
import pytest


@pytest.fixture(scope="module")
def imports():
    return grimp.build_graph("sgl_eagle", include_external_packages=True, cache_dir=None)


@pytest.mark.parametrize(
    "module",
    [
        "checkpoint.layouts",
        "checkpoint.target_layers",
        "launch.fit.check",
        "launch.plan",
        "memory.plan",
        "runtime.reasoning.detection",
        "runtime.reasoning.harmony",
        "runtime.reasoning.leaks",
        "runtime.reasoning.prompts",
        "runtime.tools.detection",
        "runtime.tools.json_calls",
    ],
)
def test_it_imports_neither_sglang_nor_torch(imports, module):
    assert not imports.find_upstream_modules(f"sgl_eagle.{module}") & {"sglang", "torch"}
