// Links to the report and its CSV table for a chosen period. The server resolves dates in its own time zone.
import { describeError, fetchJson } from "../api.js";
import { formatMessage, getElement, updateChildren } from "../dom.js";

const TIMEOUT_SECONDS = 15;

const card = getElement("reports");
const periodSelect = getElement("report-period");
const dateInputs = [getElement("report-since"), getElement("report-until")];
let latestQuery = null;

const formatDate = (isoDate) => new Date(`${isoDate}T12:00`).toLocaleDateString([], { dateStyle: "medium" });

function describeRange({ first_date, last_date, working_hours, time_zone }) {
  const dates = [...new Set([first_date, last_date])].map(formatDate).join(" to ");
  return `${dates}. Working hours: ${working_hours} (${time_zone}).`;
}

// The links are shown only once the server has confirmed that the period has counts.
async function updateLinks() {
  const period = periodSelect.value;
  const [since, until] = dateInputs.map(({ value }) => value);
  const query = period ? { period } : { since, until };
  latestQuery = query;
  for (const input of dateInputs) input.parentElement.hidden = Boolean(period);
  for (const format of ["html", "csv"]) {
    getElement(`report-${format}`).href = `report.${format}?${new URLSearchParams(query)}`;
  }
  const range = await fetchJson("report-range", query, { timeoutSeconds: TIMEOUT_SECONDS }).catch((error) => error);
  if (query !== latestQuery) return;
  const hasFailed = range instanceof Error;
  getElement("report-links").hidden = hasFailed;
  if (hasFailed) return updateChildren("report-note", ...formatMessage(`${describeError(range)}.`));
  if (period) [dateInputs[0].value, dateInputs[1].value] = [range.first_date, range.last_date];
  updateChildren("report-note", describeRange(range));
}

export function initialize() {
  card.addEventListener("toggle", () => card.open && updateLinks());
  card.addEventListener("change", updateLinks);
}

// The card depends on no live state.
export function render() {}
