import importlib
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.parametrize("name", sorted(path.stem for path in BENCHMARKS.glob("*.py")))
def test_a_script_finds_what_it_imports_from_the_package(name, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name not in ("timm", "torch", "transformers"):
            raise
        pytest.skip(f"{error.name} is not installed; it comes with the extra `benchmark`")
