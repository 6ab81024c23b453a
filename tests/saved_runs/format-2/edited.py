def objective(params):
    return params["x"] + 1
