"""Converts a Jupyter notebook to one module, which runs without a kernel."""

from __future__ import annotations

import ast
import json
import re

_MAGIC_PATTERN = re.compile(r"(?P<indent>\s*)(?P<marker>[%!])(?P<text>.*)")
_INSTALLER_PATTERN = re.compile(r"(?:sudo |python3? -m |\{sys.executable\} -m )?(?:pip3?|uv|conda|mamba|apt|apt-get)\b")
_PYTHON_CELL_MAGICS = ("time", "capture", "prun")
_SHELL_CELL_MAGICS = ("bash", "sh")
_PRELUDE = """
__import__("os").environ.setdefault("MPLBACKEND", "agg")
def display(*values, **options): print(*values)
def _display_result(name, value):
    if isinstance(value, __import__("numbers").Real): print(f"{name}={value}")
"""
_CELL_RESULT_ATTRIBUTE = "is_cell_result"


def parse_notebook(source: bytes, path: str) -> ast.Module:
    """Return the code cells of the notebook `source`, from the file `path`, as one syntax tree."""
    statements = ast.parse(_PRELUDE).body
    line_count = 0
    for cell in json.loads(source)["cells"]:
        if cell["cell_type"] != "code":
            continue
        code = _translate_cell("".join(cell["source"]))
        body = ast.increment_lineno(ast.parse(code, path), line_count).body
        line_count += code.count("\n") + 1
        if body and isinstance(body[-1], ast.Expr) and not code.rstrip().endswith(";"):
            setattr(body[-1], _CELL_RESULT_ATTRIBUTE, True)
        # A cell may start with these, but a module allows them only at its top.
        future_imports = [node for node in body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
        statements = [*future_imports, *statements, *(node for node in body if node not in future_imports)]
    return ast.fix_missing_locations(ast.Module(statements, []))


def add_result_display(tree: ast.Module) -> None:
    """Make each cell in `tree` print its last expression if that is a number, as `name=value`, like a metric."""
    for statement in tree.body:
        if isinstance(statement, ast.Expr) and hasattr(statement, _CELL_RESULT_ATTRIBUTE):
            expression = statement.value
            named_node = expression.func if isinstance(expression, ast.Call) else expression
            name = getattr(named_node, "id", None) or getattr(named_node, "attr", "result")
            statement.value = ast.Call(ast.Name("_display_result", ast.Load()), [ast.Constant(name), expression], [])
    ast.fix_missing_locations(tree)


def _translate_cell(code: str) -> str:
    """Return `code` with IPython's syntax replaced by Python."""
    first_line, _, body = code.lstrip().partition("\n")
    if first_line.startswith("%%"):
        magic_name, _, argument = first_line[2:].partition(" ")
        if magic_name in _SHELL_CELL_MAGICS:
            return _translate_magic("!", body)
        if magic_name == "writefile":
            return f"__import__('pathlib').Path({argument.strip()!r}).write_text({body!r});"
        code = body if magic_name in _PYTHON_CELL_MAGICS else ""
    lines = code.split("\n")
    while True:
        # Only the parser can tell a magic from a continuation line that starts with `%`, or from a string's content.
        try:
            ast.parse("\n".join(lines))
        except SyntaxError as error:
            index = min(error.lineno or 1, len(lines)) - 1
            match = _MAGIC_PATTERN.fullmatch(lines[index])
            if match:
                lines[index] = match["indent"] + _translate_magic(match["marker"], match["text"].strip())
                continue
            if re.fullmatch(r"\?*[\w.]+\?+|\?+[\w.]+", lines[index].strip()):
                lines[index] = ""
                continue
        return "\n".join(lines)


def _translate_magic(marker: str, text: str) -> str:
    """Return the statement for a line of `marker` and `text`. Concurrent trials must not install packages."""
    if marker == "!":
        return "pass" if _INSTALLER_PATTERN.match(text) else f"__import__('os').system({text!r});"
    magic_name, _, argument = text.partition(" ")
    if magic_name == "time":
        return argument
    if magic_name == "cd":
        return f"__import__('os').chdir({argument.strip()!r})"
    if magic_name == "run":
        return f"globals().update(__import__('runpy').run_path({argument.strip()!r}, run_name='__main__'))"
    assignment = re.fullmatch(r"(\w+)[= ]\s*(.*)", argument)
    if magic_name == "env" and assignment:
        return f"__import__('os').environ[{assignment[1]!r}] = {assignment[2]!r}"
    return "pass"
