"""A change to state that an import has read is detected, and a change to other state is not."""

import decimal
import importlib
import logging
import sys
import textwrap
import warnings

import numpy
import pytest

from hpo_cli.runtime.executed_code import ExecutedCode
from hpo_cli.runtime.import_dependencies import find_dependencies

BASE_SOURCE = """
    import contextvars, re, threading, types, numpy

    MODE = "a"
    CONFIG = {"mode": "a", "nested": {"size": 1}}
    PLUGINS = []
    UNUSED = []
    WEIGHTS = numpy.zeros(3)
    options = types.SimpleNamespace(mode="a")
    local = threading.local()
    variable = contextvars.ContextVar("variable", default=0)
    _private = None
    _singleton = None
    _square_cache = {}

    class Defaults:
        mode = None
        history = []

    class Slotted:
        __slots__ = ("mode",)

    slotted = Slotted()

    def set_private(value):
        global _private
        _private = value

    def read_private():
        return _private

    def load_singleton():
        global _singleton
        _singleton = _singleton or Defaults()
        return _singleton

    def compute_square(number):
        return _square_cache.setdefault(number, number * number)

    def create_accessors():
        value = None
        def write(new_value):
            nonlocal value
            value = new_value
        return write, lambda: value

    write_closure, read_closure = create_accessors()
"""

# Each case is (what the library runs when it is imported, what the script runs first).
DEPENDENT_CHANGES = {
    "attribute": ("base.MODE", "base.MODE = 'b'"),
    "new attribute": ("getattr(base, 'FLAG', None)", "base.FLAG = True"),
    "new attribute of a lazy module": ("base.__getattr__ = vars(base).get\nbase.int", "base.int = int"),
    "deleted attribute": ("base.PLUGINS", "del base.PLUGINS"),
    "computed attribute name": ("getattr(base, 'mode'.upper())", "base.MODE = 'b'"),
    "star import": ("from dependency_base import *", "base.read_private = print"),
    "module as an argument": ("def read(module): return module.PLUGINS[:]\nread(base)", "base.PLUGINS.append(1)"),
    "dict entry": ("base.CONFIG['mode']", "base.CONFIG['mode'] = 'b'"),
    "new dict entry": ("dict(base.CONFIG)", "base.CONFIG[1] = 1"),
    "nested dict entry": ("base.CONFIG['nested']['size']", "base.CONFIG['nested']['size'] = 2"),
    "equal value of another type": ("base.CONFIG['nested']['size']", "base.CONFIG['nested']['size'] = 1.0"),
    "array element": ("base.WEIGHTS.sum()", "base.WEIGHTS[0] = 1"),
    "instance attribute": ("base.options.mode", "base.options.mode = 'b'"),
    "slot": ("getattr(base.slotted, 'mode', None)", "base.slotted.mode = 'b'"),
    "class attribute": ("base.Defaults.mode", "base.Defaults.mode = 'b'"),
    "inherited attribute": (
        "class Child(base.Defaults):\n    def __init__(self): self.mode\nChild()",
        "base.Defaults.mode = 'b'",
    ),
    "setter": ("base.read_private()", "base.set_private(1)"),
    "lazy singleton": ("base.load_singleton().mode", "base.load_singleton().mode = 'b'"),
    "closure": ("base.read_closure()", "base.write_closure(1)"),
    "thread-local attribute": ("getattr(base.local, 'mode', None)", "base.local.mode = 'b'"),
    "context variable": ("base.variable.get()", "base.variable.set(1)"),
    "native setter": ("import sys; sys.getswitchinterval()", "sys.setswitchinterval(0.01)"),
    "decimal context": ("import decimal; decimal.getcontext().prec", "decimal.getcontext().prec = 5"),
    "numpy error state": ("import numpy; numpy.geterr()", "numpy.seterr(all='raise')"),
}
INDEPENDENT_CHANGES = {
    "unnamed attribute": ("base.MODE", "base.UNUSED.append(1)"),
    "unread setting": ("base.MODE", "base.set_private(1)"),
    "equal value": ("base.CONFIG['mode']", "base.CONFIG['mode'] = 'A'.lower()"),
    "unread class attribute": ("base.Defaults\ndef read(): dict().get('history')\nread()", "base.Defaults.history = 1"),
    "cache": ("base.compute_square(2); base.re.compile('a+')", "base.compute_square(3); base.re.compile('b+?')"),
    "lazy attribute": ("base.__getattr__ = vars(base).get\nbase.Lazy", "base.Lazy = base.Defaults"),
    "lock": ("getattr(base.Defaults, '_lock', None)", "base.Defaults._lock = base.threading.Lock()"),
    "messages": (
        "import logging, warnings; logging.getLogger('a').info(''); warnings.simplefilter('ignore')",
        "logging.getLogger('b'); warnings.simplefilter('error')",
    ),
}


@pytest.fixture(params=["monitoring", "profiler"])
def find_changes(request, tmp_path, monkeypatch):
    """Provide a function that imports a library, runs a script's statement, and returns the detected changes."""
    if request.param == "profiler":  # As before Python 3.12.
        monkeypatch.delattr(sys, "monitoring")
    monkeypatch.syspath_prepend(tmp_path)

    def find_changes(library_source, statement):
        (tmp_path / "dependency_base.py").write_text(textwrap.dedent(BASE_SOURCE))
        (tmp_path / "dependency_library.py").write_text(f"import dependency_base as base\n{library_source}")
        base = importlib.import_module("dependency_base")
        executed_code = ExecutedCode()
        with executed_code.record_calls():
            library = __import__("dependency_library")
        watches = find_dependencies(executed_code, {"dependency_library": library})
        for watch in watches:
            watch.take_snapshot()
        exec(
            statement,
            {"base": base, "decimal": decimal, "logging": logging, "numpy": numpy, "warnings": warnings, "sys": sys},
        )
        return [change for watch in watches if (change := watch.find_change())]

    switch_interval = sys.getswitchinterval()
    with decimal.localcontext(), numpy.errstate(), warnings.catch_warnings():
        yield find_changes
    sys.setswitchinterval(switch_interval)
    del sys.modules["dependency_base"], sys.modules["dependency_library"]


@pytest.mark.parametrize(("library_source", "statement"), DEPENDENT_CHANGES.values(), ids=DEPENDENT_CHANGES)
def test_change_to_read_state_is_detected(find_changes, library_source, statement):
    assert find_changes(library_source, statement)


@pytest.mark.parametrize(("library_source", "statement"), INDEPENDENT_CHANGES.values(), ids=INDEPENDENT_CHANGES)
def test_change_to_other_state_is_ignored(find_changes, library_source, statement):
    assert find_changes(library_source, statement) == []


def test_change_is_named(find_changes):
    assert find_changes("base.options.mode", "base.options.mode = 'b'") == ["dependency_base.options.mode"]
