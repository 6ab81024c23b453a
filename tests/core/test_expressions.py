"""The expression language of derived parameters and constraints."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpo_cli.core.expressions import Expression, ExpressionError, InactiveParameterError

# The name `off` has no binding, so it stands for an inactive parameter.
BINDINGS = {"a": 6, "b": 4, "model.lr": 0.5, "kind": "sgd", "sizes": [1, 2, 3]}
FUZZ_TOKENS = [
    *"ab()[]+-*/%<>,:.`' 9",
    *("**", "==", " if ", " else ", " in ", "1e308", "kind", "sizes", "off", "sum(", "int(", "9" * 30),
]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a // b + a % b - -2 ** 2", 7),
        ("`model.lr` * 2", 1.0),
        ("1 < b <= a and not kind in ['adam', 'lion']", True),
        ("a if kind == 'sgd' else off", 6),
        ("[a, off, b][-1:] + sizes[::2]", [4, 1, 3]),
        ("[a] * min(b, 2)", [6, 6]),
        ("round(sqrt(sum(sizes) + len(kind))) + floor(log(exp(2.5))) + ceil(0.1) + int(abs(-1.5))", 7),
        ("kind == '`x`' or true", True),
    ],
)
def test_expression_follows_python_semantics(text, expected):
    assert Expression(text)(BINDINGS) == expected


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        ("model.lr", "backticks"),
        ("a.__class__", "backticks"),
        ("open('x')", "may only call"),
        ("a ^ 2", r"\*\*"),
        ("a = 2", "=="),
        ("[x for x in sizes]", "use arithmetic"),
        ("f'{a}'", "use arithmetic"),
        pytest.param("-" * 1500 + "1", "nested too deeply|cannot be read", id="deep-nesting"),
        ("9**9**9", "too large"),
        ("[[0] * 9999] * 9999", "too large"),
        ("'x' * 10**12", "too large"),
        ("'%99999999999d' % 1", "concatenate"),
        ("round(1, -10**9) + 1 / 0", "division by zero"),
    ],
)
def test_unsafe_or_unbounded_expression_raises(text, message_pattern):
    with pytest.raises(ExpressionError, match=message_pattern):
        Expression(text)(BINDINGS)


@settings(max_examples=3000)
@given(st.lists(st.sampled_from(FUZZ_TOKENS) | st.text(max_size=1), max_size=12))
@pytest.mark.slow
def test_fuzzed_expression_evaluates_or_raises(tokens):
    try:
        assert isinstance(Expression("".join(tokens))(BINDINGS), int | float | str | list | None)
    except (ExpressionError, InactiveParameterError) as error:
        assert str(error)


def test_constraint_on_inactive_parameter_is_satisfied():
    assert Expression("a < 0 and off > 1").is_satisfied(BINDINGS)


def test_list_omits_inactive_parameter():
    assert not Expression("sum([a, off]) < 5").is_satisfied(BINDINGS)
