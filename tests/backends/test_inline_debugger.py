"""The inline backend gives a trial the terminal."""


def test_breakpoint_opens_debugger_in_trial(project):
    source = "def objective(params):\n    answer = 6 * 7\n    breakpoint()\n    return params['x']"
    project.write_experiment(source, resources={"backend": "inline"}, training={"max_trials": 2})
    process = project.run_cli("run", "hpo.yaml", input="p f'answer is {answer}'\ncontinue\n" * 2)
    assert process.stdout.count("answer is 42") == 2
