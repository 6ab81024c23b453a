"""Manifests that exceed a size limit."""

import resource

import pytest

from helpers.manifests import MANIFEST_PREFIX

EXPONENTIAL_ALIASES = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{level}: &a{level} [{f'*a{level - 1}, ' * 9}]\n" for level in range(1, 12)
)
OVERSIZED_SPACE = "search_space:\n" + "".join(f"  p{index}: {{values: [1]}}\n" for index in range(1001))


def limit_memory_and_cpu():
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EXPONENTIAL_ALIASES, "over 100,000 values"),
        ("a: " + "[" * 200_000, "over 32 levels"),
        ("#" * 2_000_000, "over 1,000,000 bytes"),
        (MANIFEST_PREFIX + OVERSIZED_SPACE, "the limit is 1,000"),
        ("training: {pop_size: 1e9}", "at most 10,000"),
    ],
    ids=["aliases", "nesting", "size", "parameters", "population"],
)
def test_oversized_input_is_rejected_cheaply(project, text, message):
    project.write_file("m.yaml", text)
    assert message in project.run_cli("validate", "m.yaml", exit_code=2, preexec_fn=limit_memory_and_cpu).stderr
