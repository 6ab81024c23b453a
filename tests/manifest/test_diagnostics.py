"""A manifest error names its location and its fix."""

import pytest

from helpers.manifests import build_multi_frequency_yaml, build_space_yaml, load_yaml_text
from hpo_cli import UsageError

COMMAND_PREFIX = """\
objective: {metric: l, goal: minimize}
training: {max_trials: 5}
search_space: {x: {values: [1]}, y: {values: [2]}}
"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (build_space_yaml("p: {min: 2.0, max: 1.0}"), "m.yaml:5: search_space.p.min: min (2.0) is above max (1.0)"),
        (build_space_yaml("p: {min: true, max: 1.0}"), "search_space.p.min: must be a number"),
        (build_space_yaml("p: {min: 0.0, max: .inf}"), "must be a finite number"),
        (build_space_yaml("p: {min: 0,5, max: 1.0}"), "unknown key"),
        (build_space_yaml("p: {values: [1, .nan]}"), "numbers must be finite"),
        (build_space_yaml("p: {values: [1, 1.0]}"), "lists 1.0 twice"),
        (build_space_yaml("p: {values: [{0: 1}]}"), "keys must be text"),
        (build_space_yaml("p: {values: [a], log: true}"), "has no effect beside `values`"),
        (build_space_yaml("p: {type: int, min: 0.5, max: 4}"), "must be an integer"),
        (build_space_yaml("p: {min: 0.0, max: 1.0, default: 2}"), "2 is not a value of p"),
        (build_space_yaml("p: {values: [sgd]}\n  q: {values: [1], when: {p: [SGD]}}"), "did you mean `sgd`?"),
        (
            build_space_yaml("p: {values: [1], when: {q: 1}}\n  q: {values: [1], when: {p: 1}}"),
            "conditions form a cycle",
        ),
        (build_space_yaml("p: {min: 0.0, max: 1.0}\n  q: {values: [1], when: {p: 0.5}}"), "is continuous"),
        (build_space_yaml("p: {values: [1], mutable: false}"), "only PBT reads this"),
        (build_space_yaml("p: {min: 0.0, max: 1.0}") + "engine: grid", "a grid needs a finite list"),
        (build_space_yaml("p: {values: [(64, 64), (32,)]}"), "YAML has no tuples"),
        (build_space_yaml("p: {values: [1e-3 1e-4]}"), "put commas between the numbers"),
        (build_space_yaml("model: {lr: {min: 0.1, max: 1.0}}"), "name this one `model.lr`"),
        (build_space_yaml("p: [1, 2]"), "must be a mapping such as `{values: [...]}`"),
        (build_space_yaml("p: {min:0.0, max: 1.0}"), "with a space after the colon"),
        ("engine: {name: gp_bo, gamma: 0.2}", "gp_bo would ignore it"),
        ("engine: tpe\ntraining: {pop_size: 4}", "only PBT reads this"),
        ("engine: tpee", "did you mean `tpe`?"),
        ("max_trials: 5", "it belongs under `training`"),
        ("trial: {function: m:f}\nsearch_space: {p: {values: [1]}}", "say which way is better"),
        ("trial: {function: m:f}\nsearch_space: {p: {values: [1]}}", "needs a budget"),
        ("trial: {function: m:f}\nsearch_space: {p: {values: [1]}}", "or `patience`"),
        ("trial: {function: missing.py:f}", "there is no file"),
        ("trial: {timeout: soon}", "must be a duration"),
        ("trial: {args: {data: ful}}", "did you mean `full`?"),
        ("trial: {args: {train_size: 5000}}", "set data: full"),
        ("search_space: {depth: {values: [1]}}", "to tune your own code, add a `trial`"),
        ("engine: pbt\nconfirm: {top: 2}", "PBT has no finalists"),
        ("engine: pbt\nearly_stopping: asha", "PBT replaces weak members itself"),
        ("engine: pbt\nobjective: {aggregate: best}", "PBT ranks the latest weights"),
        ("engine: pbt\nmutation: {scale: 0.2}", "only `method: noise` reads this"),
        ("selection_strategy: {truncation_fraction: 0.2}", "belongs to `strategy: truncation`"),
        ("selection_strategy: {strategy: truncation, truncation_fraction: 0.6}", "must be at most 0.5"),
        ("selection_strategy: multi_frequency", "training.pop_size: multi_frequency needs it"),
        (build_multi_frequency_yaml(4), "must be at least 6"),
        (build_multi_frequency_yaml(9), "2 must divide pop_size (9)"),
        (build_multi_frequency_yaml(16, "n_losers: 1"), "must be 8, the size of a subpopulation"),
        (build_multi_frequency_yaml(16, "n_winners: 6"), "with at least one loser"),
        (build_multi_frequency_yaml(16, "evolution_frequency_ratios: [2, 2]"), "must increase strictly"),
        (build_multi_frequency_yaml(16, "evolution_frequency_ratios: [1]"), "needs one ratio for each"),
        (COMMAND_PREFIX + "trial: {command: 'run {x}'}", "never passes y to the program"),
        (COMMAND_PREFIX + "trial: {command: 'run {arg}'}", "did you mean `args`?"),
        (COMMAND_PREFIX + "trial: {command: 'run {args} | tee log'}", "runs without a shell"),
        (COMMAND_PREFIX + "trial: {command: 'run {args} {save_dir}'}", "only filled in under PBT"),
        (COMMAND_PREFIX + "trial: {command: [run, {args}]}", "quote arguments like '{args}'"),
        (COMMAND_PREFIX + "trial: {command: 'run {args}', patterns: {l: 'loss'}}", "needs one group"),
        ("trial:\n\tfunction: m:f", "m.yaml:2: not valid YAML"),
        ("training:\u00a0{max_trials: 5}", "m.yaml:1: holds a non-breaking space"),
        ("```yaml\nengine: tpe\n```", "m.yaml:1: is a Markdown code fence"),
        ("engine: \u201ctpe\u201d", "m.yaml:1: holds curly quotes"),
        ("a: 1\n---\nb: 2", "a second document"),
        ("# nothing yet", "is empty"),
        # Keys and values from other tuners.
        ("parameters: {lr: {min: 0.1, max: 1.0}}", "search_space: {lr:"),
        (build_space_yaml("p: {distribution: log_uniform_values, min: 0.1, max: 1.0}"), "log: true"),
        (build_space_yaml("p: {low: 0.1, high: 1.0}"), "search_space.p.high: unknown key; here that is written `max`"),
        (build_space_yaml("p: tune.loguniform(1e-4, 1)"), "log: true"),
        ("objective: {direction: minimize}", "goal: minimize"),
        ("training: {target_score: 200}", "objective: {target:"),
        ("engine: bayes", "`gp_bo`"),
    ],
)
def test_error_names_location_and_fix(project, text, message):
    with pytest.raises(UsageError) as error:
        load_yaml_text(project, text)
    assert message in str(error.value)


def test_all_errors_are_reported_without_cascades(project):
    text = """
        trial: {function: m:f}
        objective: {goal: minimise}
        search_space:
          a: {min: 1.0, max: 0.5, logg: true}
          b: {values: [x], when: {c: 1}}
        training: {max_trails: 5}
    """
    project.write_file("m.yaml", text)
    lines = project.run_cli("validate", "m.yaml", exit_code=2).stderr.splitlines()
    assert sorted(line.split(": ")[:2] for line in lines) == [
        ["m.yaml:2", "objective.goal"],
        ["m.yaml:4", "search_space.a.logg"],
        ["m.yaml:4", "search_space.a.min"],
        ["m.yaml:5", "search_space.b.when.c"],
        ["m.yaml:6", "training.max_trails"],
    ]


def test_agilerl_manifest_is_detected(project):
    project.write_file("ppo.yaml", "algorithm: {name: PPO}\nenvironment: {name: CartPole-v1}\n")
    assert "AgileRL manifest" in project.run_cli("validate", "ppo.yaml", exit_code=2).stderr
