"""Which options are output paths."""

from hpo_cli.scaffolding.options import ScriptOption
from hpo_cli.scaffolding.output_paths import OutputFinder


def test_keys_of_path_section_are_classified_as_directories(tmp_path):
    options = [ScriptOption("paths.log", "./runs", "hydra"), ScriptOption("paths.data", "./data", "hydra")]
    assert OutputFinder(str(tmp_path), (), ()).find_outputs(options) == options[:1]
