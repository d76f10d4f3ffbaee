"""One adapter module for each runtime. `adapter.py` describes their interface."""

import pkgutil

import pytest

MODULES = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
pytest.register_assert_rewrite(*MODULES)
