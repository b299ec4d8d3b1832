import ast
import subprocess
import sys

from deploy.logs import PACKAGES
from tests.support.serving import ROOT, environment

NOT_REQUIRED = ("triton", "mori", "transformers")


def run_python(script):
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_every_module_imports_with_the_vendor_packages_absent():
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    modules = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in paths
        if path.stem != "__main__"
    ]
    assert len(modules) > 50
    run_python(
        f"import importlib, sys; sys.modules.update(dict.fromkeys({NOT_REQUIRED}))\n"
        f"for module in {modules}: importlib.import_module(module)"
    )


def test_each_module_of_the_command_line_can_be_the_first_to_be_imported():
    """An import circle shows only when it is entered at the wrong place."""
    run_python(
        "import importlib, pkgutil, sys, kvferry\n"
        "for _, name, _ in list(pkgutil.iter_modules(kvferry.__path__, 'kvferry.')):\n"
        "    for loaded in [each for each in sys.modules if each.startswith('kvferry.')]:\n"
        "        del sys.modules[loaded]\n"
        "    name.endswith('__main__') or importlib.import_module(name)"
    )


def test_the_command_line_starts_without_heavy_imports():
    loaded = run_python("import sys, kvferry.cli; print(*sys.modules)")
    assert not {"torch", "ray", "grpc", "aiohttp", "huggingface_hub", "numpy"} & set(loaded)


def test_no_struct_quotes_a_name_inside_a_builtin_container():
    """Python 3.10 leaves such a name a string, and msgspec then cannot decode the struct."""
    quoted = [
        f"{path.name}: {ast.unparse(part)}"
        for package in PACKAGES
        for path in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef) and node.bases
        for field in node.body
        if isinstance(field, ast.AnnAssign)
        for part in ast.walk(field.annotation)
        if isinstance(part, ast.Subscript)
        and ast.unparse(part.value) in ("list", "dict", "set", "frozenset", "tuple")
        for item in getattr(part.slice, "elts", [part.slice])
        if isinstance(item, ast.Constant) and isinstance(item.value, str)
    ]
    assert quoted == []
