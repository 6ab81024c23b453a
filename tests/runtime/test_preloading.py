"""A preloaded library behaves as if the trial had imported it, and is preloaded whenever that is possible."""

import pytest

from helpers.forking import assert_forked_equals_cold, read_logs, run_script
from helpers.inspection import get_values
from hpo_cli.runtime.patches import DESCRIBE_VARIABLE

REPORT_PRELOADED = "print('loss', int(marker.IMPORTING_PID != os.getpid()))\n"
READS_MODE = "import os\nVALUE = os.environ.get('MODE', 'unset')"
DELETES_ON_EXIT = """import atexit, os, tempfile
PATH = f"{{tempfile.gettempdir()}}/library-{{os.urandom(8).hex()}}"
{create}
atexit.register(lambda: {delete})
"""
BASE_CLASSES = "class Parent:\n    def get(self): return 'original'\nclass Child(Parent): pass"
PRINT_VALUE = "import library\nprint('loss 0', library.VALUE)"

# Each case is (the libraries, a script whose output depends on how they were imported). `x` is in `sys.argv[1]`.
ORDER_DEPENDENT_IMPORTS = {
    "variable from a parameter": ({"library": READS_MODE}, f"os.environ['MODE'] = sys.argv[1]\n{PRINT_VALUE}"),
    "variable set later": ({"library": READS_MODE}, f"if sys.argv[1] == '2': os.environ['MODE'] = 'a'\n{PRINT_VALUE}"),
    "variable set at first": (
        {"library": READS_MODE},
        f"if sys.argv[1] == '0': os.environ['MODE'] = 'a'\n{PRINT_VALUE}",
    ),
    "variable found by a scan": (
        {"library": "import os\nVALUE = [item for item in os.environ.items() if item[0].startswith('MODE')]"},
        f"os.environ['MODE_A'] = sys.argv[1]\n{PRINT_VALUE}",
    ),
    "variable of hpo": ({"library": "import os\nVALUE = os.environ['HPO_SEED']"}, PRINT_VALUE),
    "variable set by the library": (
        {"library": "import os\nos.environ['MODE'] = 'a'"},
        "print(os.getenv('MODE'))\nimport library\nprint('loss 0', os.getenv('MODE'))",
    ),
    "arguments": ({"library": "import sys\nVALUE = sys.argv[1:]"}, PRINT_VALUE),
    "arguments kept": ({"library": "from sys import argv as VALUE"}, PRINT_VALUE),
    "working directory": (
        {"library": "import os\nVALUE = os.getcwd()"},
        f"os.chdir(['/', '/usr', '/usr/bin'][int(sys.argv[1])])\n{PRINT_VALUE}",
    ),
    "search path": (
        {"library": "VALUE = 'installed'", "other___library": "VALUE = 'other'"},
        "import marker\nif sys.argv[1] == '2': sys.path.insert(0, os.path.dirname(marker.__file__) + '/other')\n"
        + PRINT_VALUE,
    ),
    "draws from a seeded generator": (
        {"library": "import random\nrandom.getrandbits(40); random.randint(0, 600); random.random()"},
        "import random\nrandom.seed(sys.argv[1])\nimport library\nprint('loss', random.random())",
    ),
    "seeding by the library": (
        {"library": "import random\nrandom.seed(1)"},
        "import library, random\nprint('loss', random.random())",
    ),
    "logging configured by the library": (
        {"library": "import logging\nlogging.basicConfig()"},
        "import logging\nlogging.basicConfig(level='INFO')\nimport library\nlogging.info('loss 0')",
    ),
    "patch by the script": (
        {"base": "def get(): return 'original'", "library": "from base import get"},
        "import base\nbase.get = lambda: 'patched'\nimport library\nprint('loss 0', library.get())",
    ),
    "attribute set by an optional library": (
        {"base": "MODE = 'original'", "library": "import base\nbase.MODE = 'patched'"},
        "import base\nif sys.argv[1] == '0': import library\nprint('loss 0', base.MODE)",
    ),
    "dict entry set by an optional library": (
        {"base": "CONFIG = {'mode': 'original'}", "library": "import base\nbase.CONFIG['mode'] = 'patched'"},
        "import base\nif sys.argv[1] == '0': import library\nprint('loss 0', base.CONFIG)",
    ),
    "setter called by an optional library": (
        {"base": "_mode = 0\ndef set_mode(): global _mode; _mode = 1", "library": "import base\nbase.set_mode()"},
        "import base\nif sys.argv[1] == '0': import library\nprint('loss', base._mode)",
    ),
    "attribute set by the script": (
        {"base": "MODE = 'original'", "library": "from base import MODE as VALUE"},
        f"import base\nbase.MODE = sys.argv[1]\n{PRINT_VALUE}",
    ),
    "attribute set by a class body": (
        {"base": "MODE = 'original'", "library": "from base import MODE as VALUE"},
        f"import base\nclass Config: base.MODE = sys.argv[1]\n{PRINT_VALUE}",
    ),
    "attribute incremented by the script": (
        {"base": "COUNT = 0", "library": "from base import COUNT as VALUE"},
        f"import base\nbase.COUNT += 1\n{PRINT_VALUE}",
    ),
    "file written by the script": (
        {"library": "VALUE = open('mode.txt').read()"},
        f"with open('mode.txt', 'w') as file: file.write(sys.argv[1])\n{PRINT_VALUE}",
    ),
    "stream replaced by the script": (
        {"library": "from sys import stdout"},
        "sys.stdout = open(1, 'w', closefd=False)\nimport library\nprint('loss', int(library.stdout is sys.stdout))",
    ),
    "module blocked by the script": (
        {"base": "", "library": "try: import base; VALUE = 'found'\nexcept ImportError: VALUE = 'blocked'"},
        f"sys.modules['base'] = None\n{PRINT_VALUE}",
    ),
    "patch by an optional library": (
        {"base": "def get(): return 'original'", "library": "import base\nbase.get = lambda: 'patched'"},
        "import base\nif sys.argv[1] == '0': import library\nprint('loss 0', base.get())",
    ),
    "patch by a skipped library": (
        {"base": "def get(): return 'original'", "library": "import base\nbase.get = lambda: 'patched'"},
        "import base\nif sys.argv[1] == '0': import library\nimport marker\nprint('loss 0', base.get())",
    ),
    "method replaced by an optional library": (
        {"base": BASE_CLASSES, "library": "import base\nbase.Parent.get = lambda self: 'patched'"},
        "import base\nif sys.argv[1] != '1': import library\nprint('loss 0', base.Child().get())",
    ),
    "method overridden by an optional library": (
        {"base": BASE_CLASSES, "library": "import base\nbase.Child.get = lambda self: 'patched'"},
        "import base\nif sys.argv[1] != '1': import library\nprint('loss 0', base.Child().get())",
    ),
    "thread of the library": (
        {"library": "import threading\nVALUE = threading.Timer(60, id)\nVALUE.daemon = True\nVALUE.start()"},
        "import library\nprint('loss 0', library.VALUE.is_alive())",
    ),
    "directory that the library deletes on exit": (
        {"library": DELETES_ON_EXIT.format(create="os.mkdir(PATH)", delete="os.rmdir(PATH)")},
        "import library\nprint('loss 0', os.path.isdir(library.PATH))",
    ),
    "file that the library deletes on exit": (
        {"library": DELETES_ON_EXIT.format(create="open(PATH, 'w').close()", delete="os.remove(PATH)")},
        "import library\nprint('loss 0', os.path.isfile(library.PATH))",
    ),
    "import of the project's code": (
        {"library": "import settings\nVALUE = settings.read_argument"},
        "import library\nprint('loss 0', library.VALUE())",
    ),
    "lazy submodule": (
        {
            "package_____init__": "import importlib\n__getattr__ = lambda _: importlib.import_module('package.lazy')",
            "package___lazy": "import sys\nget_name = lambda: sys.modules[__name__].__name__",
        },
        "import package\nprint('lazy' in vars(package), 'package.lazy' in sys.modules)\n"
        "print('loss 0', package.lazy.get_name())",
    ),
    "search without an import": (
        {"library": "VALUE = 1"},
        "import importlib.util\n"
        f"print(importlib.util.find_spec('library').origin, 'library' in sys.modules)\n{PRINT_VALUE}",
    ),
    "failing import": (
        {"library": "import marker\nraise ImportError('no driver')"},
        "try: import library\nexcept ImportError as error: print('loss 0', error)",
    ),
}


@pytest.mark.parametrize(("libraries", "source"), ORDER_DEPENDENT_IMPORTS.values(), ids=ORDER_DEPENDENT_IMPORTS)
@pytest.mark.extended
def test_forked_output_equals_cold(project, install, libraries, source):
    install(**libraries)
    project.write_file("settings.py", "import os\nPID = os.getpid()\nread_argument = lambda: PID == os.getpid()")
    assert_forked_equals_cold(project, f"import os, sys\n{source}")


def test_leading_imports_are_preloaded_for_first_trial(project, install):
    install()
    project.write_file("models/net.py", "'''The network.'''\nSIZE = 3\nimport marker\nclass Net: pass")
    assert get_values(run_script(project, f"import os, models.net, marker\n{REPORT_PRELOADED}")) == [1, 1, 1]


@pytest.mark.parametrize(
    "statement",
    [
        "os.environ['MODE'] = 'constant'",
        "os.environ['UNRELATED'] = sys.argv[1]",
        "sys.path.append(os.environ['HPO_TRIAL_DIR'])",
        "os.chdir(os.environ['HPO_TRIAL_DIR'])",
        "os.unrelated_attribute = sys.argv[1]",
    ],
)
def test_later_imports_are_preloaded_from_second_trial(project, install, statement):
    install(library=READS_MODE)
    source = f"import os, sys\n{statement}\nimport library, marker\n{REPORT_PRELOADED}"
    assert get_values(run_script(project, source)) == [0, 1, 1]


def test_probe_seeds_a_library_only_once_it_is_imported(project, install):
    torch_source = "import random\ndefault_generator = random.Random(0)\ndef manual_seed(seed): import torch"
    install(library=READS_MODE, torch=torch_source)
    source = f"import os\nos.environ['MODE'] = 'a'\nimport library, torch, marker\n{REPORT_PRELOADED}"
    assert get_values(run_script(project, source, env={DESCRIBE_VARIABLE: "1"})) == [0, 1, 1]


def test_library_that_copies_the_environment_is_preloaded(project, install):
    install(library="import os\nCOPIES = os.environ.copy(), dict(os.environ.items())")
    assert get_values(run_script(project, f"import os, library, marker\n{REPORT_PRELOADED}")) == [1, 1, 1]


def test_library_is_preloaded_with_variables_of_earlier_libraries(project, install):
    install(base="import os\nos.environ['MODE'] = 'a'", library=READS_MODE)
    assert get_values(run_script(project, f"import os, base, library, marker\n{REPORT_PRELOADED}")) == [1, 1, 1]


def test_imports_before_a_mismatch_stay_preloaded(project, install):
    install(library=READS_MODE)
    source = f"import os, sys, marker\nos.environ['MODE'] = sys.argv[1]\nimport library\n{REPORT_PRELOADED}"
    assert get_values(run_script(project, source)) == [1, 1, 1]


@pytest.mark.extended
def test_variable_read_by_native_code_is_respected(project):
    source = """
        import os, sys
        os.environ["OPENBLAS_NUM_THREADS"] = sys.argv[1]
        import numpy, threadpoolctl
        print("loss", threadpoolctl.threadpool_info()[0]["num_threads"])
    """
    assert_forked_equals_cold(project, source, values=(1, 2))


def test_unseeded_generators_differ_between_trials(project, install):
    install(library="import numpy, random\nPYTHON = random.Random()\nNUMPY = numpy.random.default_rng()")
    source = """
        import random, numpy, library
        print(random.random(), numpy.random.rand(), library.PYTHON.random(), library.NUMPY.random(), "loss", 0)
    """
    numbers = [word for log in read_logs(run_script(project, source)) for word in log.split()[:4]]
    assert len(set(numbers)) == 12


@pytest.mark.extended
def test_seeded_generators_of_library_are_kept(project, install):
    install(library="import numpy, random\nPYTHON = random.Random(1)\nNUMPY = numpy.random.default_rng(1)")
    assert_forked_equals_cold(project, "import library\nprint('loss', library.PYTHON.random(), library.NUMPY.random())")


def test_project_module_is_not_preloaded(project):
    source = """
        import constants, os, sys
        print("loss", constants.VALUE, os.getppid() != constants.PID)
    """
    project.write_file("constants.py", "import os\nVALUE = 1\nPID = os.getpid()")
    assert read_logs(run_script(project, source)) == ["loss 1 True\n"] * 3


@pytest.mark.slow
def test_import_sees_default_device_of_script(project, install):
    install(library="import torch\nVALUE = torch.empty(1).device")
    source = f"import sys, torch\nif sys.argv[1] == '2': torch.set_default_device('meta')\n{PRINT_VALUE}"
    assert [log.split()[-1] for log in read_logs(run_script(project, source))] == ["cpu", "cpu", "meta"]
