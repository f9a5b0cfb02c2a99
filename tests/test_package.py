"""The import structure of the package, and the side effects of importing it."""

import ast
import graphlib
import importlib
import importlib.util
import pathlib
import re
import subprocess
import sys
from typing import NamedTuple

import pytest

ROOT = pathlib.Path(__file__).parent.parent
PACKAGE = "expfam_jax"
LAYERS = [
    "core",
    "tracing",
    "execution",
    "data",
    "special",
    "supports",
    "features",
    "solvers",
    "integration",
    "sampling",
    "family",
    "derived",
    "named",
    "inference",
    "fitting",
    "bayes",
    "geometry",
    "regression",
    "selection",
    "models",
    "__init__",  # the public namespace, which loads the three optional adapters lazily
    "formula",
    "plot",
    "sklearn",
]
"""Each package may import only from itself and from those that precede it."""


class Import(NamedTuple):
    importer: str
    module: str
    name: str
    """The name that is read from `module`, or "" if the module itself is imported."""
    is_type_only: bool
    """True under `if TYPE_CHECKING`."""

    def __str__(self):
        return f"{self.importer} imports {self.module}.{self.name}".rstrip(".")


def get_layer(module):
    return [*module.split("."), "__init__"][1]


def is_internal(module):
    return module.split(".")[0] == PACKAGE


def parse_imports(importer, path, modules):
    """Yield each import in the file at `path`, at any depth, and each attribute of an imported module."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    guards = [node for node in nodes if isinstance(node, ast.If)]
    guards = [node for node in guards if ast.unparse(node.test).removeprefix("typing.") == "TYPE_CHECKING"]
    type_only_nodes = {node for guard in guards for statement in guard.body for node in ast.walk(statement)}
    parent = importer if path.stem == "__init__" else importer.rpartition(".")[0]
    aliases = {}
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else []:
            module, name = alias.name, ""
            if isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
                is_submodule = f"{source}.{alias.name}" in modules
                module, name = (f"{source}.{alias.name}", "") if is_submodule else (source, alias.name)
            yield (entry := Import(importer, module, name, node in type_only_nodes))
            if not name:
                aliases[alias.asname or alias.name] = entry
    for node in nodes:
        if isinstance(node, ast.Attribute) and (entry := aliases.get(ast.unparse(node.value))):
            yield entry._replace(name=node.attr)


def collect_imports(root):
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in sorted(root.glob(f"{PACKAGE}/**/*.py"))
    }
    return [entry for module, path in paths.items() for entry in parse_imports(module, path, paths)]


def find_upward_imports(imports):
    return [
        str(entry)
        for entry in imports
        if is_internal(entry.module)
        and LAYERS.index(get_layer(entry.module)) > LAYERS.index(get_layer(entry.importer))
    ]


def find_private_imports(imports):
    """Return the imports of an underscore-prefixed name or module from another package or library.

    The standard library is exempt, because it documents such names, as it does `sys._getframe`.
    """
    return [
        str(entry)
        for entry in imports
        if re.search(r"\._(?!_\w+__\b)", f"{entry.module}.{entry.name}")
        and entry.module not in sys.stdlib_module_names
        and not (is_internal(entry.module) and get_layer(entry.module) == get_layer(entry.importer))
    ]


def find_cycle(imports):
    """Return the modules of one run-time import cycle, each imported by the next, or an empty list."""
    sorter = graphlib.TopologicalSorter()
    for entry in imports:
        if not entry.is_type_only:
            sorter.add(entry.importer, entry.module)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


@pytest.fixture(scope="module")
def imports():
    return collect_imports(ROOT)


def test_layers_list_every_package():
    paths = ROOT.glob(f"{PACKAGE}/**/*.py")
    assert {path.relative_to(ROOT).with_suffix("").parts[1] for path in paths} == set(LAYERS)


def test_packages_import_only_lower_layers(imports):
    assert find_upward_imports(imports) == []


def test_private_names_are_not_imported_across_packages(imports):
    assert find_private_imports(imports) == []


def test_modules_have_no_import_cycle(imports):
    assert find_cycle(imports) == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from expfam_jax.core.arrays import public", []),
        ("from expfam_jax.fitting import api", [find_upward_imports]),
        ("import expfam_jax as ef", [find_upward_imports]),
        ("from expfam_jax.core.arrays import _private", [find_private_imports]),
        ("from expfam_jax.core import arrays\narrays._private", [find_private_imports]),
        ("from jax._src import core", [find_private_imports]),
        ("def load():\n    from .second import value", [find_cycle]),
        ("if TYPE_CHECKING:\n    from expfam_jax.data.second import _value", []),
    ],
)
def test_import_checks_detect_violations(source, expected, tmp_path):
    sources = {
        "core/arrays.py": "",
        "data/first.py": source,
        "data/second.py": "from expfam_jax.data import first",
        "fitting/api.py": "",
    }
    for name, text in sources.items():
        (path := tmp_path / PACKAGE / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    checks = find_upward_imports, find_private_imports, find_cycle
    assert [check for check in checks if check(collect_imports(tmp_path))] == expected


def test_import_changes_no_setting_and_starts_no_backend():
    program = """
import sys
import jax
before = dict(jax.config.values)
import expfam_jax
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"formulaic", "matplotlib", "pandas", "polars", "sklearn"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
print(jax.device_count("cpu"))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip() == "3"


@pytest.mark.parametrize(
    ("adapter", "module", "command"),
    [
        ("plot", "matplotlib", 'pip install matplotlib, or in a clone of expfam_jax, pip install ".[plot]"'),
        ("formula", "formulaic", "pip install formulaic"),
        ("sklearn", "sklearn", "pip install scikit-learn"),
    ],
)
def test_missing_extra_error_gives_install_command(adapter, module, command, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"expfam_jax.{adapter}", raising=False)
    with pytest.raises(ImportError, match=re.escape(command)):
        importlib.import_module(f"expfam_jax.{adapter}")
