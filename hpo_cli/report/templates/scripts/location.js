// Keeps the open trial and the filters in the URL's fragment, so that each has a link and Back closes a trial.
//   trial=12            the open trial
//   search=width%3D512  the search box
//   lr.from=0.01        a bound of a range; also `.to`, and `.failed` to include failed trials that have no value
//   kind.is=adam        a selected category; repeated for each
// Opening a trial adds a history entry, and every other change replaces the current one.

/** Whether `history.back()` has been called and has not taken effect yet. */
let isGoingBack = false;

function encodeFragment() {
  const fields = new URLSearchParams();
  if (selection.openRow != null) fields.set("trial", trialDetails[selection.openRow].name);
  if (selection.query) fields.set("search", selection.query);
  for (const [{ name, levels: labels }, { levels, low, high, includesFailed }] of selection.filters) {
    if (levels) {
      for (const level of levels) fields.append(`${name}.is`, labels[level]);
      if (!levels.size) fields.set(`${name}.none`, "1");
    }
    if (low != null) fields.set(`${name}.from`, low);
    if (high != null) fields.set(`${name}.to`, high);
    if (includesFailed) fields.set(`${name}.failed`, "1");
  }
  return fields.toString();
}

/** Return the filter on `column` in the fragment's `fields`, or null if there is none. */
function decodeFilter({ name, levels: labels }, fields) {
  const includesFailed = fields.has(`${name}.failed`) || undefined;
  if (labels) {
    const selectedLabels = fields.getAll(`${name}.is`);
    if (!selectedLabels.length && !fields.has(`${name}.none`)) return null;
    const levels = makeRange(labels.length).filter((level) => selectedLabels.includes(labels[level]));
    return { levels: new Set(levels), includesFailed };
  }
  const [low, high] = ["from", "to"]
    .map((bound) => Number.parseFloat(fields.get(`${name}.${bound}`)))
    .map((value) => (Number.isFinite(value) ? value : null));
  return low == null && high == null ? null : { low, high, includesFailed };
}

/** Show the trial and the filters that the fragment names. An unknown trial or column is ignored. */
function applyFragment() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const filters = columns.map((column) => [column, decodeFilter(column, fields)]);
  selection.openRow = rowsByName.get(fields.get("trial")) ?? null;
  selection.query = fields.get("search") ?? "";
  selection.filters = new Map(filters.filter(([, filter]) => filter));
  refreshFilters();
  if (selection.openRow == null) getElement("trial").close();
  else openTrial(selection.openRow);
}

function updateFragment() {
  // An embedded page, as in a notebook, shares its host's history.
  if (isGoingBack || window !== top) return;
  const isTrialOpen = selection.openRow != null;
  if (!isTrialOpen && history.state?.isTrialEntry) {
    isGoingBack = true;
    history.back();
    return;
  }
  const fragment = encodeFragment();
  const url = location.href.split("#")[0] + (fragment && `#${fragment}`);
  const hasTrialInUrl = new URLSearchParams(location.hash.slice(1)).has("trial");
  try {
    if (isTrialOpen && !hasTrialInUrl) history.pushState({ isTrialEntry: true }, "", url);
    else if (url !== location.href) history.replaceState(history.state, "", url);
  } catch (error) {
    if (error.name !== "SecurityError") throw error; // Safari limits the rate of these calls.
  }
}

function initLocation() {
  selection.listeners.push(updateFragment);
  addEventListener("popstate", () => {
    const isOwnNavigation = isGoingBack;
    isGoingBack = false;
    // After the page's own navigation, its state may already have changed again.
    if (isOwnNavigation) updateFragment();
    else applyFragment();
  });
  applyFragment();
  if (selection.openRow == null && selection.rows.length < allRows.length) getElement("filters").scrollIntoView();
}
