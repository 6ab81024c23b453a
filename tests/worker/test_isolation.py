"""Each Python trial starts from the state that importing its module left."""

import pytest

import hpo_cli
from helpers.inspection import get_statuses, get_values
from helpers.project import SEARCH_MANIFEST, is_process_alive

# Each case is (module-level code, function body). The body returns 1 only if it starts from the initial state.
STATE_MUTATIONS = {
    "dict": ("state = {'n': 0}", "state['n'] += 1; return state['n']"),
    "array": ("import numpy; state = numpy.zeros(9)", "state[3] += 1; return state[3]"),
    "tensor": (
        "import torch; net = torch.nn.Linear(1, 1); net.bias.data.zero_()",
        "net.bias.data += 1; return net.bias",
    ),
    "generator": ("state = (n for n in range(1, 9))", "return next(state)"),
    "itertools.count": ("import itertools; state = itertools.count(1)", "return next(state)"),
    "itertools.chain": ("import itertools; state = itertools.chain([1, 2], [3])", "return next(state)"),
    "itertools.cycle": (
        "import itertools; state = itertools.cycle([3, 1, 2]); [*zip('1234', state)]",
        "return next(state)",
    ),
    "class attribute": ("class State: n = 0", "State.n += 1; return State.n"),
    "imported module": ("import helper", "helper.calls.append(1); return len(helper.calls)"),
    "lazily imported module": ("", "import helper; helper.calls.append(1); return len(helper.calls)"),
    "functools.cache": (
        "import functools; load_data = functools.cache(lambda: [])",
        "load_data().append(1); return len(load_data())",
    ),
    "large array": ("import numpy; state = numpy.zeros(10**6)", "state[1] += 1; return state[1]"),
    "long list": ("state = [[0] for _ in range(10**4)]", "state[1][0] += 1; return state[1][0]"),
    "array view": ("import numpy; state = numpy.zeros((99, 99))[::2, 1]", "state[1] += 1; return state[1]"),
    "data frame": ("import pandas; df = pandas.DataFrame({'a': [0] * 9})", "df.loc[1, 'a'] += 1; return df.a.sum()"),
    "environment": ("import os", "os.environ['N'] = os.getenv('N', '') + '.'; return len(os.environ['N'])"),
    "library attribute": ("import json", "json.n = getattr(json, 'n', 0) + 1; return json.n"),
    "sys.argv": ("import sys", "sys.argv.append('--amp'); return sys.argv.count('--amp')"),
    "file offset": ("stream = open(__file__, 'rb', buffering=0)", "stream.read(1); return stream.tell()"),
    "logger handlers": (
        "import logging; logger = logging.getLogger('train')",
        "logger.addHandler(logging.NullHandler()); return len(logger.handlers)",
    ),
}


@pytest.mark.parametrize(("module_code", "body"), STATE_MUTATIONS.values(), ids=STATE_MUTATIONS)
def test_module_state_resets_between_trials(project, module_code, body):
    project.write_file("helper.py", "calls = []")
    source = f"{module_code}\ndef objective(params):\n    {body}"
    assert get_values(project.run_experiment(source, training={"max_trials": 3})) == [1, 1, 1]


# Each case is (module-level code, a mutation that only the first trial makes, an expression that detects it).
FIRST_TRIAL_MUTATIONS = {
    "functools.cache": (
        "import functools; load_data = functools.cache(lambda: [])",
        "load_data().append(1)",
        "len(load_data())",
    ),
    "lazily imported module": ("", "import helper; helper.calls.append(1)", "len(__import__('helper').calls)"),
    "numpy error state": (
        "",
        "import numpy; numpy.seterr(all='raise')",
        "__import__('numpy').geterr()['over'] == 'raise'",
    ),
    "torch global state": (
        "import torch",
        "torch.set_default_dtype(torch.float64); torch.backends.cudnn.benchmark = True",
        "torch.backends.cudnn.benchmark or torch.ones(1).dtype == torch.float64",
    ),
}


@pytest.mark.parametrize(
    ("module_code", "mutation", "detector"), FIRST_TRIAL_MUTATIONS.values(), ids=FIRST_TRIAL_MUTATIONS
)
@pytest.mark.extended
def test_first_trial_mutation_does_not_leak(project, module_code, mutation, detector):
    project.write_file("helper.py", "calls = []")
    source = f"""
        {module_code}
        def objective(params):
            if params["x"] == 0:
                {mutation}
            return int({detector})
    """
    result = project.run_experiment(source, engine="grid", search_space={"x": {"values": [0, 1, 2]}})
    assert {trial.params["x"]: trial.value for trial in result.trials} == {0: 1, 1: 0, 2: 0}


def test_lazy_import_side_effects_reach_every_trial(project):
    project.write_file("helper.py", "import os\nos.environ['N'] = '7'")
    source = "import os\ndef objective(params):\n    import helper\n    return int(os.environ['N'])"
    assert set(get_values(project.run_experiment(source))) == {7}


def test_inline_backend_resets_module_state(project):
    source = "state = []\ndef objective(params):\n    state.append(1)\n    return len(state)"
    project.write_experiment(source, resources={"backend": "inline"})
    result = hpo_cli.run(project.path / "hpo.yaml", project.path / "run")
    assert set(get_values(result)) == {1}


@pytest.mark.slow
def test_unmodified_data_loads_once(project):
    source = """
        import logging, os, sklearn.datasets, torch
        print("import", file=open("loads.log", "a"))
        logger = logging.getLogger("train")
        DATA = sklearn.datasets.load_iris()
        TABLE = sklearn.datasets.load_iris(as_frame=True).frame
        TENSORS = torch.utils.data.TensorDataset(torch.ones(9, 2).T, torch.zeros(2))

        def objective(params):
            logger.info("training %s %s", TABLE[TABLE.target > 0].describe(), TENSORS[1])
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
            torch.backends.cudnn.benchmark = True
            torch.set_float32_matmul_precision("high")
            return DATA.data.mean() + params["x"]
    """
    project.run_experiment(source)
    assert (project.path / "loads.log").read_text().split() == ["import"]


@pytest.mark.parametrize(("fresh_process", "import_count"), [(False, 1), (True, 3)])
def test_fresh_process_imports_for_each_trial(project, fresh_process, import_count):
    source = "import os\nIMPORTING_PID = os.getpid()\ndef objective(params): return IMPORTING_PID"
    trial = SEARCH_MANIFEST["trial"] | {"fresh_process": fresh_process}
    result = project.run_experiment(source, trial=trial, training={"max_trials": 3})
    assert len(set(get_values(result))) == import_count


@pytest.mark.slow
def test_idle_joblib_pool_ends_with_its_trial(project):
    source = """
        import os, joblib
        def objective(params):
            return joblib.Parallel(2)(joblib.delayed(os.getpid)() for _ in range(2))[0]
    """
    result = project.run_experiment(source, training={"max_trials": 2})
    assert [is_process_alive(int(pid)) for pid in get_values(result)] == [False, False]


@pytest.mark.extended
def test_pending_alarm_does_not_leak(project):
    source = """
        import os, signal, time
        def objective(params):
            if os.environ["HPO_TRIAL_DIR"].endswith("/0"):
                signal.alarm(1)
            else:
                time.sleep(1.3)
            return params["x"]
    """
    assert get_statuses(project.run_experiment(source, training={"max_trials": 2})) == ["completed"] * 2
