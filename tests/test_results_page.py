import importlib
from pathlib import Path


def test_the_published_tables_are_those_of_the_stored_reports(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    builder = importlib.import_module("tables")
    for page, tables in builder.PAGES.items():
        text = page.read_text(encoding="utf-8")
        assert all(f"<!-- {name} -->" in text for name in tables)
        assert builder.rebuilt(text, tables) == text
