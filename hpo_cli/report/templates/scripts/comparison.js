// Entry point of the comparison page: plots each run's best value so far against each resource that it consumed.

for (const { title, resource, objective, common_budget: commonBudget, runs } of pageData.charts) {
  const series = runs.map(({ name, points }, index) => ({
    name,
    color: getGroupColor(index),
    width: 2,
    items: [{ path: buildStepPath(points) }],
  }));
  const spec = {
    x: { name: resource, is_integer: resource !== "seconds" },
    y: objective,
    series,
    referenceLine: { value: commonBudget, label: "common budget" },
  };
  new Plot(getElement("main-charts"), title, () => spec).registerFigure();
}
drawFigures();
