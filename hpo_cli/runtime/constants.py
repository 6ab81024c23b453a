"""Finds the constants in a module's syntax tree, and replaces them for `trial.globals`.

A constant's name is its dotted path: `LR`, `Config.lr` in a class, `params.eta` in a dict or among a call's keywords,
and `main.lr` for a function's variable or default. An optimizer's positional learning rate is its `lr`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

_LITERAL_NODES = (
    *(ast.Constant, ast.List, ast.Tuple, ast.Load),
    *(ast.UnaryOp, ast.unaryop, ast.BinOp, ast.operator),
)
_PATH_CONSTRUCTORS = ("Path", "pathlib.Path")
_OPTIMIZER_NAMES = ("sgd", "adam", "adamw", "adamax", "nadam", "radam", "adagrad", "adadelta", "rmsprop", "lion")
_ENVIRONMENT_GETTERS = ("os.environ.get", "os.getenv", "environ.get", "getenv")


class Scope(NamedTuple):
    """The surroundings of a statement."""

    prefix: str = ""
    is_nested: bool = False
    """Whether it is inside a function, or is a call whose result has no name."""
    is_conditional: bool = False
    is_in_loop: bool = False


class Definition(NamedTuple):
    """The expression `node` gives the constant `name` its value."""

    name: str
    node: ast.expr
    scope: Scope


def find_definitions(tree: ast.Module, prefix: str = "") -> dict[str, list[Definition]]:
    """Return the definitions that a parameter replaces, by its name, which starts with `prefix`.

    They are the name's literal values, or else its first value. So `lr = lr * 0.5` still applies to a replaced `lr`,
    and so does a schedule that assigns literals in a loop.
    """
    all_definitions: dict[str, list[Definition]] = {}
    for definition in _iter_block_definitions(tree.body, Scope(prefix)):
        all_definitions.setdefault(definition.name, []).append(definition)
    selected = {}
    for name, definitions in all_definitions.items():
        literals = [definition for definition in definitions if is_literal(definition.node)]
        outside_loops = [definition for definition in literals if not definition.scope.is_in_loop]
        selected[name] = outside_loops or literals[:1] or definitions[:1]
    return selected


def replace_constants(tree: ast.Module, values: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Write `values` into `tree` by name, and return the names that it defines."""
    replacements: dict[int, ast.expr] = {}
    definitions_by_name = find_definitions(tree, prefix)
    names = [name for name in values if name in definitions_by_name]
    for name in names:
        for definition in definitions_by_name[name]:
            node = _build_literal(values[name], is_tuple=isinstance(definition.node, ast.Tuple))
            replacements[id(definition.node)] = ast.copy_location(node, definition.node)

    class Replacer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return replacements.get(id(node)) or self.generic_visit(node)

    if names:
        ast.fix_missing_locations(Replacer().visit(tree))
    return names


def is_literal(node: ast.expr) -> bool:
    """Return whether `node` is a literal, or arithmetic on literals such as `2**-10`."""
    return all(isinstance(child, _LITERAL_NODES) for child in ast.walk(node))


def evaluate_literal(node: ast.expr) -> Any:
    """Return the value of `node`, for which `is_literal` holds, or None if evaluating it fails."""
    try:
        return eval(compile(ast.Expression(node), "<constant>", "eval"), {})
    except (ArithmeticError, TypeError, ValueError):
        return None


def iter_environment_reads(tree: ast.Module) -> Iterator[tuple[str, Any]]:
    """Yield the name and the default of each call in `tree` such as `os.environ.get("LR", 0.01)`."""
    for node in ast.walk(tree):
        if not (isinstance(node, ast.Call) and _get_dotted_name(node.func) in _ENVIRONMENT_GETTERS):
            continue
        if len(node.args) == 2 and all(map(is_literal, node.args)):
            yield str(evaluate_literal(node.args[0])), evaluate_literal(node.args[1])


def _build_literal(value: Any, is_tuple: bool = False) -> ast.expr:
    if isinstance(value, list):
        return (ast.Tuple if is_tuple else ast.List)([_build_literal(item) for item in value], ast.Load())
    if isinstance(value, dict):
        return ast.Dict([ast.Constant(key) for key in value], [_build_literal(item) for item in value.values()])
    return ast.Constant(value)


def _iter_block_definitions(statements: Iterable[ast.AST], scope: Scope) -> Iterator[Definition]:
    for statement in statements:
        if isinstance(statement, ast.Assign):
            for target in statement.targets:
                yield from _iter_assignment_definitions(target, statement.value, scope)
        elif isinstance(statement, ast.AnnAssign) and statement.value:
            yield from _iter_assignment_definitions(statement.target, statement.value, scope)
        elif isinstance(statement, ast.ClassDef):
            yield from _iter_block_definitions(
                statement.body, scope._replace(prefix=f"{scope.prefix}{statement.name}.")
            )
        elif isinstance(statement, ast.FunctionDef):
            yield from _iter_function_definitions(statement, scope)
        elif isinstance(statement, ast.Return) and statement.value:
            yield from _iter_item_definitions(scope.prefix[:-1], statement.value, scope)
        elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
            name = scope.prefix + (_get_dotted_name(statement.value.func) or "call")
            yield from _iter_item_definitions(name, statement.value, scope._replace(is_nested=True))
        elif isinstance(statement, (ast.For, ast.While)):
            yield from _iter_block_definitions(statement.body, scope._replace(is_in_loop=True))
        elif isinstance(statement, ast.If) and "'__main__'" not in ast.dump(statement.test):
            yield from _iter_block_definitions(statement.body + statement.orelse, scope._replace(is_conditional=True))
        elif isinstance(statement, (ast.If, ast.With, ast.Try)):
            yield from _iter_block_definitions(statement.body, scope)


def _iter_function_definitions(function: ast.FunctionDef, outer_scope: Scope) -> Iterator[Definition]:
    scope = Scope(f"{outer_scope.prefix}{function.name}.", is_nested=True)
    arguments = function.args
    positional_defaults = zip(reversed(arguments.posonlyargs + arguments.args), reversed(arguments.defaults))
    for argument, default in (*positional_defaults, *zip(arguments.kwonlyargs, arguments.kw_defaults)):
        if default:
            yield Definition(scope.prefix + argument.arg, default, scope)
    yield from _iter_block_definitions(function.body, scope)


def _iter_assignment_definitions(target: ast.expr, value: ast.expr, scope: Scope) -> Iterator[Definition]:
    if isinstance(target, ast.Tuple):
        if isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts):
            for item_target, item in zip(target.elts, value.elts):
                yield from _iter_assignment_definitions(item_target, item, scope)
        elif target.elts:
            yield from _iter_item_definitions(scope.prefix + (_get_dotted_name(target.elts[0]) or "_"), value, scope)
        return
    name = _get_dotted_name(target)
    if name:
        yield from _iter_value_definitions(scope.prefix + name, value, scope)


def _iter_value_definitions(name: str, value: ast.expr, scope: Scope) -> Iterator[Definition]:
    """Yield the definition of `name` as `value`, and those of its items."""
    if isinstance(value, ast.Call):
        function_name = _get_dotted_name(value.func) or ""
        if function_name in _PATH_CONSTRUCTORS and len(value.args) == 1:
            value = value.args[0]
        elif function_name.rpartition(".")[2] in ("field", "Field"):  # Of a dataclass or a pydantic model.
            defaults = [keyword.value for keyword in value.keywords if keyword.arg == "default"]
            value = (*defaults, *value.args, value)[0]
    yield Definition(name, value, scope)
    yield from _iter_item_definitions(name, value, scope)


def _iter_item_definitions(name: str, value: ast.expr, scope: Scope) -> Iterator[Definition]:
    """Yield the dict items, pairs and keyword arguments in `value`, also those of calls inside it, under `name`."""
    if isinstance(value, ast.Dict):
        for key, item in zip(value.keys, value.values):
            if isinstance(key, ast.Constant) and isinstance(key.value, str):
                yield from _iter_value_definitions(f"{name}.{key.value}", item, scope)
    elif isinstance(value, ast.Tuple) and len(value.elts) == 2 and isinstance(_get_constant(value.elts[0]), str):
        yield from _iter_value_definitions(f"{name}.{_get_constant(value.elts[0])}", value.elts[1], scope)
    elif isinstance(value, (ast.List, ast.Tuple)):
        for item in value.elts:
            yield from _iter_item_definitions(name, item, scope)
    elif isinstance(value, ast.Attribute):
        yield from _iter_item_definitions(name, value.value, scope)
    elif isinstance(value, ast.Call):
        for keyword in value.keywords:
            if keyword.arg:
                yield from _iter_value_definitions(f"{name}.{keyword.arg}", keyword.value, scope)
        if (_get_dotted_name(value.func) or "").rpartition(".")[2].lower() in _OPTIMIZER_NAMES:
            # The rate is the first argument in Keras and optax, and follows the parameters in torch.
            rates = [argument for argument in value.args[:2] if isinstance(_get_constant(argument), float)]
            if rates and (rates[0] is value.args[0] or isinstance(value.args[0], ast.Call)):
                yield Definition(f"{name}.lr", rates[0], scope)
        for operand in (value.func, *value.args):
            yield from _iter_item_definitions(name, operand, scope)


def _get_constant(node: ast.expr) -> Any:
    return node.value if isinstance(node, ast.Constant) else None


def _get_dotted_name(node: ast.expr) -> str | None:
    """Return `a.b` for the expression `a.b` or `a["b"]`, and None for one that is not such a path."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        key = node.attr
    elif isinstance(node, ast.Subscript):
        index = node.slice
        if type(index).__name__ == "Index":  # Python 3.8 wraps it.
            index = vars(index)["value"]
        if not (isinstance(index, ast.Constant) and isinstance(index.value, str)):
            return None
        key = index.value
    else:
        return None
    parent_name = _get_dotted_name(node.value)
    return parent_name and f"{parent_name}.{key}"
