// Hand counts, and the error of the system's counts against them.
import { describeError, fetchJson } from "../api.js";
import { addButtonGroupListener, createHtml, formatDateTime, formatMessage, getElement, updateChildren } from "../dom.js";

const REFRESH_MILLISECONDS = 30000; // another browser may have entered a count
const TIMEOUT_SECONDS = 15;

const card = getElement("hand-counts");
const input = getElement("hand-count");
let listing = { entries: [], accuracy: null };
let hasToken = false;
let hasLoadFailed = false;
let nextRefreshTime = 0; // on the clock of performance.now()
let requestNumber = 0;

const formatSigned = (value, digits = 0) => value
  .toLocaleString("en", { signDisplay: "exceptZero", minimumFractionDigits: digits, maximumFractionDigits: digits })
  .replace("-", "−");

const formatPercent = (fraction) => (fraction > 0 && fraction < 0.005 ? "<1%" : `${Math.round(100 * fraction)}%`);

const showError = (message) => updateChildren("hand-count-error", ...formatMessage(message));

function createEntry({ id, time, hand_count, system_count, status }) {
  const timeText = formatDateTime(time);
  const error = system_count === null ? "excluded" : `error ${formatSigned(system_count - hand_count)}`;
  const notes = [timeText, error, ...(status === "DEGRADED" ? ["degraded"] : [])];
  const attributes = { type: "button", class: "danger", value: id, "aria-label": `Delete the count of ${timeText}` };
  return createHtml("li", {},
    createHtml("div", {},
      `${hand_count} by hand, system ${system_count ?? "unknown"}`, createHtml("p", { class: "muted" }, notes.join(", "))),
    hasToken ? createHtml("button", attributes, "Delete") : "");
}

function listFigures({ sample_count, mean_absolute_error, bias, relative_error }) {
  return [
    ["Counts compared", String(sample_count)],
    ["Mean absolute error", mean_absolute_error.toFixed(1)],
    ["Bias", formatSigned(bias, 1)],
    ["Relative error", relative_error === null ? "–" : formatPercent(relative_error)],
  ];
}

function renderCard() {
  const { entries, accuracy } = listing;
  card.hidden = !hasToken && !entries.length;
  getElement("hand-count-form").hidden = !hasToken;
  updateChildren("accuracy-summary", accuracy ? `Mean error ${accuracy.mean_absolute_error.toFixed(1)}` : "");
  updateChildren("accuracy", ...(accuracy ? listFigures(accuracy) : []).map(([term, value]) =>
    createHtml("div", {}, createHtml("dt", { class: "muted" }, term), createHtml("dd", {}, value))));
  updateChildren("accuracy-note", accuracy
    ? "Errors are in people. A positive one means that the system counted too many."
    : "Count the people in the room now and then. Each count is compared with the system's, if that is known.");
  updateChildren("hand-count-list", ...entries.map(createEntry).reverse());
}

// Resolves to whether it succeeded. Without `body`, it only reads.
async function sendRequest(endpoint, body) {
  const number = ++requestNumber;
  nextRefreshTime = performance.now() + REFRESH_MILLISECONDS;
  try {
    const response = await fetchJson(endpoint, {}, { body, timeoutSeconds: TIMEOUT_SECONDS });
    if (number === requestNumber) listing = response;
    if (body || hasLoadFailed) showError("");
    hasLoadFailed = false;
    renderCard();
    return true;
  } catch (error) {
    hasLoadFailed = !body;
    showError(describeError(error));
    return false;
  }
}

async function saveCount(event) {
  event.preventDefault();
  if (!/^\d+$/.test(input.value.trim())) return showError("enter a whole number, such as 0 or 12");
  const button = getElement("hand-count-save");
  button.disabled = true; // which also stops the Enter key from saving twice
  if (await sendRequest("hand-counts", { count: Number(input.value) })) input.value = "";
  button.disabled = false;
}

export function initialize() {
  getElement("hand-count-form").addEventListener("submit", saveCount);
  addButtonGroupListener("hand-count-list", (id) =>
    confirm("Delete this hand count?") && sendRequest("hand-counts/delete", { id }));
}

export function render({ state }) {
  if (!state) return;
  if (performance.now() >= nextRefreshTime) sendRequest("hand-counts");
  if (hasToken === state.has_token) return;
  hasToken = state.has_token;
  renderCard();
}
