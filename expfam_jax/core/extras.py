"""Packages that only some features need."""

import importlib
from typing import Any

# For each: the name that pip knows it by, and this project's extra that holds it.
_PACKAGES = {
    "formulaic": ("formulaic", "formula"),
    "matplotlib": ("matplotlib", "plot"),
    "pandas": ("pandas", "formula"),
    "polars": ("polars", None),
    "sklearn": ("scikit-learn", "sklearn"),
}


def import_extra(module: str, feature: str) -> Any:
    """Import an optional `module` that `feature` needs, or raise an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        package, extra = _PACKAGES[module]
        other = f', or in a clone of expfam_jax, pip install ".[{extra}]"' if extra else ""
        raise ModuleNotFoundError(
            f"{feature} needs {package}. Run: pip install {package}{other}", name=module
        ) from error
