// A scale maps an axis's values to positions between 0 and 1. An axis has a `name` and these optional properties:
//   labels       the axis is categorical, and its values are indices into this list
//   domain       fixed [low, high] bounds
//   scale        "linear", "log", or "reverse" for uniform in log(1 − value)
//   goal         "minimize" or "maximize", if the axis is an objective
//   is_integer   only integers get ticks
//   isFlipped    the axis runs from high to low

const TRANSFORMS = {
  // Divided by 4 so that the difference of two finite values cannot overflow.
  linear: { forward: (value) => value / 4, inverse: (transformed) => transformed * 4 },
  log: { forward: Math.log10, inverse: (transformed) => 10 ** transformed },
  reverse: { forward: (value) => -Math.log10(1 - value), inverse: (transformed) => 1 - 10 ** -transformed },
};
const POSITION_TOLERANCE = 1e-6;
const LOG_TICK_MANTISSAS = [
  [1],
  [1, 3],
  [1, 2, 5],
  [1, 2, 3, 5],
  [1, 1.5, 2, 3, 5, 7],
  [1, 1.5, 2, 3, 4, 5, 6, 8],
  [1, 1.2, 1.4, 1.7, 2, 2.5, 3, 4, 5, 6, 7, 8],
];
const MAX_LOG_TICK_GAP = 0.37; // As a fraction of the axis.

const isOutsideAxis = (position) => position < -POSITION_TOLERANCE || position > 1 + POSITION_TOLERANCE;
const getQuantile = (sortedValues, fraction) => sortedValues[Math.floor(fraction * (sortedValues.length - 1))];

/**
 * Create the scale of `axis` that covers `values`, padded by the fraction `margin` at each end.
 * With `excludeOutliers`, an objective's axis ends before poor results that would compress all the others.
 */
function createScale(axis, values, { excludeOutliers = true, margin = 0.04 } = {}) {
  const sortedValues = Float64Array.from(axis.labels ? [] : (axis.domain ?? values)).sort();
  const scaleType = axis.scale ?? inferScaleType(axis, sortedValues);
  const { forward, inverse } = TRANSFORMS[scaleType];

  let bounds = axis.labels ? [-0.5, axis.labels.length - 0.5] : [sortedValues[0] ?? 0, sortedValues.at(-1) ?? 1];
  if (excludeOutliers && axis.goal && sortedValues.length > 3) {
    bounds = findInlierBounds(sortedValues, axis.goal, forward);
  }
  const [low, high] = bounds.map(forward);
  let padding = axis.labels ? 0 : (high - low) * margin;
  if (low === high) padding = Math.abs(low) / 10 || 0.25;
  const [start, end] = axis.isFlipped ? [high + padding, low - padding] : [low - padding, high + padding];

  const toPosition = (value) => (forward(value) - start) / (end - start);
  const toExactValue = (position) =>
    clampValue(inverse(start + position * (end - start)), -Number.MAX_VALUE, Number.MAX_VALUE);

  /** Return the value with the fewest significant digits that is drawn at `position`. */
  function toRoundedValue(position) {
    const exactValue = toExactValue(position);
    const roundedValues = makeRange(16).map((index) => Number(exactValue.toPrecision(index + 1)));
    return roundedValues.find((value) => Math.abs(toPosition(value) - position) < 0.003) ?? exactValue;
  }

  /** Return about `tickCount` pairs of `[position, label]`. */
  function computeTicks(tickCount) {
    if (axis.labels) {
      const levels = subsampleEvenly(makeRange(axis.labels.length), 4 * tickCount);
      return levels.map((level) => [toPosition(level), axis.labels[level]]);
    }
    const domain = [toExactValue(0), toExactValue(1)].sort(compareNumbers);
    const logTicks = scaleType === "linear" ? null : computeLogTicks(scaleType, domain, tickCount, axis.is_integer);
    // Linear ticks are uneven on another scale, so it gets one more.
    const linearTickCount = scaleType === "linear" ? tickCount : tickCount + 1;
    const tickValues = logTicks ?? computeLinearTicks(domain, linearTickCount, axis.is_integer);
    return tickValues
      .map((value) => [toPosition(value), formatNumber(value, 12)])
      .filter(([position]) => position > -POSITION_TOLERANCE && position < 1 + POSITION_TOLERANCE);
  }

  return { toPosition, toRoundedValue, computeTicks };
}

/** Choose a log scale for a positive loss whose `sortedValues` span more than a factor of 30. */
function inferScaleType(axis, sortedValues) {
  const isPositiveLoss = axis.goal === "minimize" && sortedValues.length > 3 && sortedValues[0] > 0;
  return isPositiveLoss && getQuantile(sortedValues, 0.9) > 30 * sortedValues[0] ? "log" : "linear";
}

/** Return the bounds of the values within 4 times the distance from the best value to the worst decile. */
function findInlierBounds(sortedValues, goal, transform) {
  const bestValue = goal === "minimize" ? sortedValues[0] : sortedValues.at(-1);
  const worstDecile = getQuantile(sortedValues, goal === "minimize" ? 0.9 : 0.1);
  const measureDistance = (value) => Math.abs(transform(value) - transform(bestValue));
  const maxDistance = 4 * measureDistance(worstDecile);
  const inliers = maxDistance ? sortedValues.filter((value) => measureDistance(value) <= maxDistance) : sortedValues;
  return [inliers[0], inliers.at(-1)];
}

/** Return multiples of 1, 2 or 5 times a power of ten, about `tickCount` of which lie between `low` and `high`. */
function computeLinearTicks([low, high], tickCount, isInteger) {
  const minStep = Math.max(high / tickCount - low / tickCount, isInteger ? 1 : Number.MIN_VALUE);
  const magnitude = 10 ** Math.floor(Math.log10(minStep));
  const step = [1, 2, 5, 10].map((factor) => factor * magnitude).find((size) => size >= 0.8 * minStep);
  return makeRange(2 * tickCount)
    .map((index) => (Math.ceil(low / step) + index) * step)
    .filter(Number.isFinite);
}

/**
 * Return the sparsest set of round values in `domain` that has about `tickCount` members and leaves no long part of a
 * logarithmic axis unlabeled. Return null if the domain is so narrow that linear ticks are evenly spread.
 */
function computeLogTicks(scaleType, domain, tickCount, isInteger) {
  const reflectValue = (value) => (scaleType === "reverse" ? 1 - value : value);
  const [low, high] = domain.map((bound) => Math.log10(reflectValue(bound))).sort(compareNumbers);
  if (!Number.isFinite(high - low)) return null;
  const strides = [200, 100, 50, 20, 10, 5, 3, 2].map((stride) => [stride, [1]]);
  for (const [stride, mantissas] of [...strides, ...LOG_TICK_MANTISSAS.map((values) => [1, values])]) {
    const tickValues = makeRange(Math.ceil((high - low) / stride) + 2)
      .map((index) => (Math.floor(low / stride) + index) * stride)
      .flatMap((exponent) => mantissas.map((mantissa) => Number(`${mantissa}e${exponent}`)))
      .filter((value) => isInRange(Math.log10(value), low - 1e-9, high + 1e-9))
      .filter((value) => !isInteger || Number.isInteger(value));
    const exponents = [low, ...tickValues.map(Math.log10), high];
    const maxGap = Math.max(...exponents.slice(1).map((exponent, index) => exponent - exponents[index]));
    if (tickValues.length >= 0.7 * tickCount && maxGap <= MAX_LOG_TICK_GAP * (high - low)) {
      return tickValues.map(reflectValue);
    }
  }
  return null;
}
