"""Replace this example, gradient descent on an ill-conditioned quadratic, with your own training."""


def objective(params):
    weights = [1.0, 1.0]
    velocity = [0.0, 0.0]
    curvature = [1.0, 10.0]
    for _ in range(params["epochs"]):
        for i in range(2):
            velocity[i] = params["momentum"] * velocity[i] + curvature[i] * weights[i]
            weights[i] -= params["lr"] * velocity[i]
        # Yielding once an epoch lets hpo stop a poor trial early. Returning once works too.
        yield {"val_loss": sum(c * w * w for c, w in zip(curvature, weights, strict=True))}
