import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_each_function_in_the_table_of_equations_is_in_its_file():
    page = (ROOT / "docs" / "method.md").read_text("utf-8")
    rows = re.findall(r"^\| (.+) \| (.+) \| \[`.+`\]\(\.\./(\S+\.py)\) \|$", page, re.MULTILINE)
    for _, names, path in rows:
        tree = ast.parse((ROOT / path).read_text("utf-8"))
        defined = {
            node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)
        }
        assert set(names.replace("`", "").split(", ")) <= defined, path
    places = " ".join(place for place, *_ in rows)
    assert {int(n) for n in re.findall(r"Equation (\d+)", places)} == set(range(1, 11))
    assert "Algorithm 1" in places
