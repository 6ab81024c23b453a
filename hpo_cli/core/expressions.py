"""A restricted expression language for constraints and derived parameters.

Python's parser builds the syntax tree, and this module compiles an allowlist of node types to
closures. Nothing is passed to `eval`, so an expression can access only its bindings.
"""

import ast
import math
import operator
import re
import warnings
from collections.abc import Callable, Container, Mapping
from typing import Any

from hpo_cli.core import equality_syntax

type Bindings = Mapping[str, Any]
"""The value of each name. An inactive parameter is absent."""
type _Evaluator = Callable[[Bindings], Any]

_MAX_TEXT_LENGTH = 2000
_MAX_DEPTH = 50
_MAX_MAGNITUDE = 1e300
_MAX_ITEM_COUNT = 10_000
_MAX_ROUNDING_DIGITS = 400
_EQUALITY_TOLERANCE = 1e-10
_STRING_OR_BACKTICK_PATTERN = re.compile(r"""('[^']*'|"[^"]*")|`([^`]+)`""")
_YAML_LITERALS = {"true": True, "false": False, "null": None}


class ExpressionError(ValueError):
    """An expression cannot be parsed or evaluated. The message says what to change."""


class InactiveParameterError(Exception):
    """An expression refers to a conditional parameter that is inactive."""


def _compute_power(base: Any, exponent: Any) -> Any:
    # The float power overflows immediately, whereas an integer power could run indefinitely.
    float_power = math.pow(base, exponent)
    return base**exponent if isinstance(base + exponent, int) else float_power


def _multiply_operands(left: Any, right: Any) -> Any:
    for sequence, repeat_count in ((left, right), (right, left)):
        if isinstance(sequence, list | str) and _count_items(sequence) * repeat_count > _MAX_ITEM_COUNT:
            raise OverflowError
    return left * right


def _compute_remainder(dividend: Any, divisor: Any) -> Any:
    return (dividend + 0) % divisor  # Adding 0 rejects strings, for which % would format.


def _round_number(number: Any, digits: int | None = None) -> Any:
    if digits is None:
        return round(number)
    return round(number, max(-_MAX_ROUNDING_DIGITS, min(digits, _MAX_ROUNDING_DIGITS)))


def _is_equal(left: Any, right: Any, scale: float) -> Any:
    """Compare floats up to rounding error. Beside an exact 0, that is relative to the operands' `scale`."""
    if {type(left), type(right)} not in ({float}, {float, int}):
        return left == right
    absolute_tolerance = 0.0 if left and right else _EQUALITY_TOLERANCE * scale
    return math.isclose(left, right, rel_tol=_EQUALITY_TOLERANCE, abs_tol=absolute_tolerance)


def _count_items(value: Any) -> int:
    """Count `value` itself plus its characters or, recursively, its list items."""
    if isinstance(value, list):
        return 1 + sum(map(_count_items, value))
    if isinstance(value, str):
        return 1 + len(value)
    return 1


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: _multiply_operands,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: _compute_remainder,
    ast.Pow: _compute_power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "abs": abs,
    "len": len,
    "sqrt": math.sqrt,
    "log": math.log,
    "exp": math.exp,
    "floor": math.floor,
    "ceil": math.ceil,
    "int": int,
    "float": float,
    "round": _round_number,
    "sum": lambda items: sum(items),
}
_HINT_BY_UNSUPPORTED_NODE: dict[type, str] = {
    ast.Attribute: "a name with a dot goes in backticks, as in `model.lr`",
    ast.BitXor: "write a power as **",
    ast.BitAnd: "write `and`",
    ast.BitOr: "write `or`",
    ast.Is: "write ==",
    ast.IsNot: "write !=",
}


class Expression:
    """A compiled expression. The constructor raises ExpressionError if `text` is invalid."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.names = set[str]()
        """The parameters, constants and metrics that the expression refers to."""
        self._name_by_alias: dict[str, str] = {}
        root = self._parse_text(text)
        self._evaluator = self._compile_node(root, depth=0)
        self.comparisons = [
            (self._compile_node(lesser, depth=0), self._compile_node(greater, depth=0))
            for lesser, greater in _extract_inequalities(root)
        ]
        """The (lesser, greater) operands if the expression is a conjunction of inequalities, else empty."""
        self._equalities = [
            (self._compile_node(ast.BinOp(left, ast.Sub(), right), depth=-1), self._find_continuous_inputs(left, right))
            for left, right in equality_syntax.find_required_equalities(root)
        ]
        self._nested_equality_inputs = self._find_continuous_inputs(*equality_syntax.find_nested_operands(root))
        self.continuous_inputs = self._find_continuous_inputs(root)
        """The names whose values reach the result without being rounded or compared."""
        identifiers = _find_identifiers_outside_lists(root)
        self._required_names = {self._name_by_alias.get(name, name) for name in identifiers} & self.names

    def __call__(self, bindings: Bindings) -> Any:
        """Evaluate the expression. Raises InactiveParameterError or ExpressionError."""
        return _run_evaluator(self._evaluator, bindings)

    def evaluate_comparisons(self, bindings: Bindings) -> list[tuple[Any, Any]]:
        """Evaluate both operands of each of `comparisons`."""
        return [
            (_run_evaluator(lesser, bindings), _run_evaluator(greater, bindings))
            for lesser, greater in self.comparisons
        ]

    def has_required_equality(self, names: Container[str]) -> bool:
        """Return whether the expression, or one of its conjuncts, is an equality that is continuous in `names`."""
        return any(name in names for _, inputs in self._equalities for name in inputs)

    def has_nested_equality(self, names: Container[str]) -> bool:
        """Return whether any other equality or membership test is continuous in one of `names`."""
        return any(name in names for name in self._nested_equality_inputs)

    def evaluate_equalities(self, bindings: Bindings, names: Container[str]) -> list[Any]:
        """Return left minus right for each required equality that is continuous in one of `names`.

        Raises InactiveParameterError if the constraint is vacuously satisfied, or ExpressionError.
        """
        if missing_names := self._required_names - bindings.keys():
            raise InactiveParameterError(min(missing_names))
        return [
            _run_evaluator(difference, bindings)
            for difference, inputs in self._equalities
            if any(name in names for name in inputs)
        ]

    def is_satisfied(self, bindings: Bindings) -> bool:
        """Evaluate the expression as a constraint.

        It is vacuously satisfied if it names an inactive parameter outside a list. Otherwise, an
        evaluation error is a violation.
        """
        try:
            return bool(self(bindings)) or not self._required_names <= bindings.keys()
        except InactiveParameterError:
            return True
        except ExpressionError:
            return not self._required_names <= bindings.keys()

    def _find_continuous_inputs(self, *nodes: ast.expr) -> set[str]:
        identifiers = {identifier for node in nodes for identifier in equality_syntax.iter_continuous_identifiers(node)}
        return {self._name_by_alias.get(identifier, identifier) for identifier in identifiers} & self.names

    def _parse_text(self, text: str) -> ast.expr:
        if len(text) > _MAX_TEXT_LENGTH:
            raise ExpressionError(f"is over {_MAX_TEXT_LENGTH:,} characters long; split it into derived parameters")
        source = _STRING_OR_BACKTICK_PATTERN.sub(self._replace_backticks, text.replace("\n", " ").strip())
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(source, mode="eval").body
        except SyntaxError, ValueError, RecursionError, MemoryError:
            has_assignment = re.search("(?<![=<>!])=(?!=)", text)
            hint = "compare with ==" if has_assignment else "write it as in Python, such as lr / 10"
            raise ExpressionError(f"cannot be read; {hint}, and put any unusual name in backticks") from None

    def _replace_backticks(self, match: re.Match[str]) -> str:
        """Replace a name in backticks by a valid identifier, and leave a string literal unchanged."""
        string_literal, quoted_name = match.groups()
        if string_literal:
            return string_literal
        alias = f"_quoted_{len(self._name_by_alias)}_"
        self._name_by_alias[alias] = quoted_name
        return f" {alias} " if match.start() else f"{alias} "

    def _compile_node(self, node: ast.AST | None, depth: int) -> _Evaluator:
        """Compile `node` to a closure, and record its identifiers in `names`."""
        if depth > _MAX_DEPTH:
            raise ExpressionError("is nested too deeply; split it into derived parameters")

        def compile_children(*children: ast.AST | None) -> list[_Evaluator]:
            return [self._compile_node(child, depth + 1) for child in children]

        match node:
            case None:  # An omitted slice bound.
                return lambda bindings: None
            case ast.Constant(value=None | int() | float() | str() as constant):
                return _build_call(lambda: constant, [])
            case ast.Name(id=identifier) if identifier in _YAML_LITERALS:
                return lambda bindings: _YAML_LITERALS[identifier]
            case ast.Name(id=identifier):
                name = self._name_by_alias.get(identifier, identifier)
                self.names.add(name)
                return lambda bindings: _get_binding(bindings, name)
            case ast.BinOp(left, binary_operator, right):
                return _build_call(_get_operator(binary_operator), compile_children(left, right))
            case ast.UnaryOp(unary_operator, operand):
                return _build_call(_get_operator(unary_operator), compile_children(operand))
            case ast.Compare(left, operator_nodes, comparators):
                operators = [_get_operator(operator_node) for operator_node in operator_nodes]
                evaluators = compile_children(left, *comparators)
                return _build_comparison_chain(operators, evaluators, self._find_continuous_inputs(left, *comparators))
            case ast.BoolOp(boolean_operator, operands):
                return _build_short_circuit(isinstance(boolean_operator, ast.Or), compile_children(*operands))
            case ast.IfExp(test, body, orelse):
                condition, if_true, if_false = compile_children(test, body, orelse)
                return lambda bindings: if_true(bindings) if condition(bindings) else if_false(bindings)
            case ast.List(items) | ast.Tuple(items):
                return _build_list(compile_children(*items))
            case ast.Subscript(sequence, ast.Slice(lower, upper, step)):
                arguments = compile_children(sequence, lower, upper, step)
                return _build_call(lambda items, *bounds: items[slice(*bounds)], arguments)
            case ast.Subscript(sequence, index):
                return _build_call(operator.getitem, compile_children(sequence, index))
            case ast.Call(ast.Name(id=function_name), argument_nodes, []) if function_name in FUNCTIONS:
                return _build_call(FUNCTIONS[function_name], compile_children(*argument_nodes))
            case ast.Call():
                raise ExpressionError(f"may only call {', '.join(sorted(FUNCTIONS))}, with positional arguments")
        raise _build_unsupported_error(node)


def _run_evaluator(evaluator: _Evaluator, bindings: Bindings) -> Any:
    try:
        return evaluator(bindings)
    except OverflowError:
        raise ExpressionError("its value is too large") from None
    except (ArithmeticError, TypeError, ValueError, LookupError) as error:
        raise ExpressionError(str(error)) from None


def _find_identifiers_outside_lists(root: ast.expr) -> set[str]:
    nodes_in_lists: set[ast.AST] = set()
    for node in ast.walk(root):
        if isinstance(node, ast.List | ast.Tuple):
            nodes_in_lists.update(ast.walk(node))
    return {node.id for node in ast.walk(root) if isinstance(node, ast.Name) and node not in nodes_in_lists}


def _extract_inequalities(node: ast.expr) -> list[tuple[ast.expr, ast.expr]]:
    """Return the (lesser, greater) operands if `node` is a conjunction of inequalities, else []."""
    match node:
        case ast.BoolOp(ast.And(), operands):
            pairs_by_operand = [_extract_inequalities(operand) for operand in operands]
            if all(pairs_by_operand):
                return [pair for pairs in pairs_by_operand for pair in pairs]
        case ast.Compare(first_operand, operator_nodes, comparators):
            pairs = []
            left_operands = [first_operand, *comparators]
            for left, operator_node, right in zip(left_operands, operator_nodes, comparators, strict=False):
                if isinstance(operator_node, ast.Lt | ast.LtE):
                    pairs.append((left, right))
                elif isinstance(operator_node, ast.Gt | ast.GtE):
                    pairs.append((right, left))
                else:
                    return []
            return pairs
    return []


def _build_unsupported_error(node: ast.AST | None) -> ExpressionError:
    default_hint = "use arithmetic, comparisons, and, or, not, in, `x if c else y`, lists and slices"
    hint = _HINT_BY_UNSUPPORTED_NODE.get(type(node), default_hint)
    return ExpressionError(f"uses unsupported syntax; {hint}")


def _get_operator(operator_node: ast.AST) -> Callable[..., Any]:
    if type(operator_node) not in _OPERATORS:
        raise _build_unsupported_error(operator_node)
    return _OPERATORS[type(operator_node)]


def _get_binding(bindings: Bindings, name: str) -> Any:
    if name not in bindings:
        raise InactiveParameterError(name)
    return bindings[name]


def _check_size(value: Any) -> Any:
    """Return `value`, or raise OverflowError. Bounding every intermediate value bounds the run time."""
    if isinstance(value, int | float):
        if not abs(value) <= _MAX_MAGNITUDE:  # Also rejects NaN.
            raise OverflowError
    elif _count_items(value) > _MAX_ITEM_COUNT:
        raise OverflowError
    return value


def _build_call(function: Callable[..., Any], arguments: list[_Evaluator]) -> _Evaluator:
    return lambda bindings: _check_size(function(*[argument(bindings) for argument in arguments]))


def _build_comparison_chain(
    operators: list[Callable[..., Any]], operands: list[_Evaluator], input_names: set[str]
) -> _Evaluator:
    """Build a chain such as `a < b == c`. The values of `input_names` bound the rounding error of its `operands`."""

    def compare_values(compare: Callable[..., Any], left: Any, right: Any, bindings: Bindings) -> Any:
        if compare not in (operator.eq, operator.ne):
            return compare(left, right)
        magnitudes = [abs(value) for value in map(bindings.get, input_names) if isinstance(value, float) and value]
        return _is_equal(left, right, max(magnitudes, default=0.0)) == (compare is operator.eq)

    def evaluate_chain(bindings: Bindings) -> bool:
        values = [operand(bindings) for operand in operands]
        comparisons = zip(operators, values, values[1:], strict=False)
        return all(compare_values(compare, left, right, bindings) for compare, left, right in comparisons)

    return evaluate_chain


def _build_short_circuit(stop_on: bool, operands: list[_Evaluator]) -> _Evaluator:
    """Build `or` if `stop_on` is True, and `and` if it is False."""

    def evaluate_operands(bindings: Bindings) -> Any:
        for operand in operands:
            value = operand(bindings)
            if bool(value) == stop_on:
                break
        return value

    return evaluate_operands


def _build_list(items: list[_Evaluator]) -> _Evaluator:
    """Build a list literal that omits each of `items` that refers to an inactive parameter."""

    def evaluate_items(bindings: Bindings) -> Any:
        values = []
        for item in items:
            try:
                values.append(item(bindings))
            except InactiveParameterError:
                continue
        return _check_size(values)

    return evaluate_items
