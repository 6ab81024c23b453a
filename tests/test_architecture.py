"""The package's layering, and which modules may import heavy libraries."""

import ast
import subprocess
import sys

import pytest

from helpers.project import REPOSITORY_ROOT

PACKAGE_DIRECTORY = REPOSITORY_ROOT / "hpo_cli"

# A subpackage may import from itself and from later layers, but not from another subpackage in its layer.
LAYERS = [
    "__main__ __init__",
    "api",
    "cli",
    "report scaffolding testing",
    "running",
    "backends store engines mnist",
    "manifest models",
    "worker",
    "tracking",
    "core runtime",
]
LAYER_BY_SUBPACKAGE = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}
ALLOWED_PATH_BY_LIBRARY = {
    "torch": "mnist/",
    "torchvision": "mnist/",
    "ray": "backends/ray.py",
    "typer": "cli/",
    "rich": "cli/",
    "cloudpickle": "api/pickling.py",
    "optuna": "api/optuna_",
}


def iter_imports():
    """Yield each import in the package as (the importer's relative path, the imported name's components)."""
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        relative_path = path.relative_to(PACKAGE_DIRECTORY).as_posix()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield relative_path, (prefix + alias.name).split(".")


@pytest.mark.extended
def test_imports_follow_layer_order():
    dependencies = {
        (path.split("/")[0].removesuffix(".py"), components[1])
        for path, components in iter_imports()
        if components[0] == "hpo_cli"
    }
    assert len(dependencies) > 50
    violations = {
        (importer, imported)
        for importer, imported in dependencies
        if importer != imported and LAYER_BY_SUBPACKAGE[importer] >= LAYER_BY_SUBPACKAGE[imported]
    }
    assert violations == set()


def test_only_plugin_registry_references_mnist():
    paths = [path for path in PACKAGE_DIRECTORY.rglob("*.py") if "hpo_cli.mnist" in path.read_text()]
    assert [path.name for path in paths if path.parent.name != "mnist"] == ["built_in.py"]


@pytest.mark.extended
def test_heavy_imports_are_confined():
    violations = [
        (path, components)
        for path, components in iter_imports()
        if not path.startswith(ALLOWED_PATH_BY_LIBRARY.get(components[0], ""))
    ]
    assert violations == []


def test_worker_imports_only_standard_library():
    script = "import sys; before = set(sys.modules); import hpo_cli.worker.__main__; print(*set(sys.modules) - before)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    packages = {name.split(".")[0] for name in module_names}
    assert packages - sys.stdlib_module_names - {"__mp_main__", "_missing_stdlib_info"} == {"hpo_cli"}
