# yaml-language-server: $schema=../../hpo.schema.json
# A trial need not be Python: this one is a shell script with positional arguments.
name: branin
trial:
  command: sh branin.sh {x} {y}
  patterns: {height: 'the height is (\S+)'}
objective: {metric: height, goal: minimize}
search_space:
  x: {min: -5.0, max: 10.0}
  y: {min: 0.0, max: 15.0}
training: {max_trials: 40}
