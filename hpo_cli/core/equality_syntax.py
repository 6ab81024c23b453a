"""Finds the equalities in the syntax tree of an expression, and the names in which they are continuous."""

import ast
from collections.abc import Iterator

_DISCRETE_FUNCTIONS = ("round", "int", "floor", "ceil", "len")


def find_required_equalities(node: ast.expr) -> list[tuple[ast.expr, ast.expr]]:
    """Return the (left, right) operands of each `==` that is `node` or one of its conjuncts."""
    match node:
        case ast.BoolOp(ast.And(), operands):
            return [pair for operand in operands for pair in find_required_equalities(operand)]
        case ast.Compare():
            return list(_iter_operand_pairs(node, (ast.Eq,)))
    return []


def find_nested_operands(root: ast.expr) -> list[ast.expr]:
    """Return the operands of each `in` under `root`, and of each `==` that `root` does not require."""
    required_pairs = find_required_equalities(root)
    comparisons = (node for node in ast.walk(root) if isinstance(node, ast.Compare))
    pairs = (pair for node in comparisons for pair in _iter_operand_pairs(node, (ast.Eq, ast.In)))
    return [operand for pair in pairs if pair not in required_pairs for operand in pair]


def iter_continuous_identifiers(node: ast.AST) -> Iterator[str]:
    """Yield the identifiers under `node` whose values reach its result without being rounded or compared."""
    children: list[ast.AST]
    match node:
        case ast.Name(id=identifier):
            yield identifier
            return
        case ast.Compare() | ast.BinOp(op=ast.FloorDiv()) | ast.UnaryOp(op=ast.Not()):
            return
        case ast.Call(ast.Name(id=function_name)) if function_name in _DISCRETE_FUNCTIONS:
            return
        case ast.IfExp(_, body, orelse):
            children = [body, orelse]
        case _:
            children = list(ast.iter_child_nodes(node))
    for child in children:
        yield from iter_continuous_identifiers(child)


def _iter_operand_pairs(node: ast.Compare, operator_types: tuple[type, ...]) -> Iterator[tuple[ast.expr, ast.expr]]:
    for left, operator_node, right in zip([node.left, *node.comparators], node.ops, node.comparators, strict=False):
        if isinstance(operator_node, operator_types):
            yield left, right
