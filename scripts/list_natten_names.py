"""Lists the public names of a NATTEN release with their signatures, from its source package.

The tests hold `install_as_natten` to these lists. It reads the source, and runs none of it.
"""

import argparse
import ast
from collections.abc import Iterator
from pathlib import Path

_Definition = ast.FunctionDef | ast.ClassDef | ast.ImportFrom | ast.expr
_Modules = dict[str, dict[str, _Definition]]


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, ast.If | ast.Try):
            yield from _statements(node.body + node.orelse)
        else:
            yield node


def _definitions(file: Path, package: list[str]) -> dict[str, _Definition]:
    found: dict[str, _Definition] = {}
    for node in _statements(ast.parse(file.read_text(encoding="utf-8")).body):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            found[node.targets[0].id] = node.value
        elif isinstance(node, ast.AnnAssign) and node.value:
            found[ast.unparse(node.target)] = node.value
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) + 1 - node.level] if node.level else []
            home = ".".join([*parents, *filter(None, [node.module])])
            if home.startswith("natten"):
                found |= {x.asname or x.name: ast.ImportFrom(home, [x], 0) for x in node.names}
    return found


def _resolved(modules: _Modules, module: str, name: str) -> _Definition | None:
    """Through imports and aliases."""
    found = modules.get(module, {}).get(name)
    if isinstance(found, ast.ImportFrom):
        return _resolved(modules, str(found.module), found.names[0].name)
    return _resolved(modules, module, found.id) if isinstance(found, ast.Name) else found


def _signature(function: ast.FunctionDef, is_method: bool = False) -> str:
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    text = ast.unparse(function.args)
    return f"({text.partition(', ')[2] if is_method else text})"


def _lines(path: str, definition: _Definition | None) -> list[str]:
    if isinstance(definition, ast.FunctionDef):
        return [path + _signature(definition)]
    if not isinstance(definition, ast.ClassDef):
        return [path]
    methods = {x.name: _signature(x, True) for x in definition.body if type(x) is ast.FunctionDef}
    if "Function" in map(ast.unparse, definition.bases):
        return [path, f"{path}.apply{methods['forward']}"]
    forward = [f"{path}.forward{methods['forward']}"] if "forward" in methods else []
    return [path + methods.get("__init__", ""), *forward]


def _is_public(modules: _Modules, module: str, name: str, is_package: bool) -> bool:
    """A module's imports count only if it exports them, or `natten` takes them from it."""
    if "._" in module or name.startswith("_") or name == "logger":
        return name == "__version__"
    if is_package or not isinstance(modules[module][name], ast.ImportFrom):
        return True
    exported = modules[module].get("__all__")
    is_exported = isinstance(exported, ast.List) and name in ast.literal_eval(exported)
    return is_exported or getattr(modules["natten"].get(name), "module", None) == module


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="an unpacked source package")
    source = parser.parse_args().folder / "src"
    modules: _Modules = {}
    packages = set()
    for file in sorted(source.glob("natten/**/*.py")):
        *package, last = file.relative_to(source).with_suffix("").parts
        module = ".".join(package if last == "__init__" else [*package, last])
        modules[module] = _definitions(file, package)
        packages.add(".".join(package))
    for module, definitions in sorted(modules.items()):
        for name in sorted(definitions):
            if _is_public(modules, module, name, module in packages):
                print(*_lines(f"{module}:{name}", _resolved(modules, module, name)), sep="\n")


if __name__ == "__main__":
    main()
