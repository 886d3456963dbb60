import runpy
from pathlib import Path


def test_the_published_tables_are_those_of_the_stored_reports():
    tables = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "tables.py"))
    page = tables["PAGE"].read_text()
    assert all(f"<!-- {name} -->" in page for name in tables["TABLES"])
    assert tables["rebuilt"](page) == page
