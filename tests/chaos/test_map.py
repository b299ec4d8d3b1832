"""The README beside this file names only tests that exist, and that CI runs."""

import ast
import re

from tests.support.serving import ROOT

PAGE = (ROOT / "tests/chaos/README.md").read_text()
NAMED = re.compile(r"`([\w/]+/test_\w+\.py)::(\w+)`")


def test_every_named_test_exists_and_is_neither_slow_nor_for_a_gpu():
    named = NAMED.findall(PAGE)
    assert len(named) == PAGE.count("::") > 0
    for file, name in named:
        module = ast.parse((ROOT / "tests" / file).read_text())
        tests = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
        assert name in tests, f"tests/{file} has no {name}"
        marks = {ast.unparse(mark) for mark in tests[name].decorator_list}
        for node in module.body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "pytestmark":
                marks |= set(re.findall(r"pytest\.mark\.\w+", ast.unparse(node.value)))
        assert not marks & {"pytest.mark.slow", "pytest.mark.gpu"}, f"CI does not run {name}"


def test_every_kind_of_fault_has_a_test():
    faults = PAGE.partition("\n## Known kinds of fault\n")[2].partition("\n## ")[0]
    sections = faults.split("\n### ")[1:]
    assert len(sections) == 18
    assert [text.partition("\n")[0] for text in sections if not NAMED.search(text)] == []
