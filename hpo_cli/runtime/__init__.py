"""The trial runtime: the only part of hpo that runs in the user's interpreter.

That may be any Python from 3.8 on, without hpo installed. So this package imports only the standard library and,
relatively, itself. It is loaded there by path, under the name `_hpo_runtime`.
"""
