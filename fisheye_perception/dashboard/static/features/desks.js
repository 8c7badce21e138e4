// The desks' markers on the plan, and the card with their totals. editor.js edits them as shapes.
import { describeError, fetchJson } from "../api.js";
import { createHtml, createSvg, formatMessage, formatTranslation, getElement, updateChildren } from "../dom.js";
import { getOwnValue } from "../panels.js";

const STATES = ["free", "occupied", "unknown"];
const ICON_RADIUS = 10; // of the paths below
const MIN_RADIUS_PIXELS = 3;
const MAX_RADIUS_PIXELS = 11;
const MAX_HIT_RADIUS_PIXELS = 20;
const LABEL_CHARACTER_PIXELS = 6.5;
const MAX_LABEL_LENGTH = 14;
// The outline and the symbol of each state, so that color is not the only difference.
const ICON_PATHS = {
  free: ["M-6-9H6q3 0 3 3V6q0 3-3 3H-6q-3 0-3-3V-6q0-3 3-3Z", "M-4.5 0l3 3.5 6-7"],
  occupied: ["M0-9A9 9 0 0 1 0 9 9 9 0 0 1 0-9Z", "M0-5.5a2.7 2.7 0 0 1 0 5.4 2.7 2.7 0 0 1 0-5.4M-5 4.5a5.5 5.5 0 0 1 10 0 7 7 0 0 1-10 0"],
  unknown: ["M0-10.5 10.5 0 0 10.5-10.5 0Z", "M-2.3-2.2A2.3 2.3 0 1 1 0 .3v.9M0 4.3v.1"],
};

const renderKeys = new Map(); // by element id, or marker index
let markers = [];
let spacing = { key: "", distance: Infinity };

// Returns whether `inputs` differ from the previous call's, so that a poll does not rebuild hundreds of elements.
function updateRenderKey(id, inputs) {
  const key = JSON.stringify(inputs);
  const hasChanged = renderKeys.get(id) !== key;
  renderKeys.set(id, key);
  return hasChanged;
}

const getDeskState = (state, name) => getOwnValue(state?.desks, name) ?? "unknown";

const createIconPaths = (deskState, attributes = {}) =>
  ICON_PATHS[deskState].map((d) => createSvg("path", { d, ...attributes }));

const createIcon = (deskState) => createSvg(
  "svg", { class: `desk ${deskState}`, viewBox: "-12 -12 24 24", "aria-hidden": true }, ...createIconPaths(deskState));

// Returns the median pixel distance from a desk to its nearest neighbor.
function getSpacingPixels(points, [scaleX, scaleY]) {
  const aspectRatio = Math.abs(scaleY / scaleX);
  const key = String([aspectRatio.toFixed(3), points]);
  if (key !== spacing.key) {
    const distances = points.map(([x, y], index) => Math.sqrt(points.reduce((nearest, other, otherIndex) => (
      otherIndex === index ? nearest : Math.min(nearest, (other[0] - x) ** 2 + ((other[1] - y) * aspectRatio) ** 2)
    ), Infinity)));
    spacing = { key, distance: distances.sort((a, b) => a - b)[points.length >> 1] ?? Infinity };
  }
  return spacing.distance * Math.abs(scaleX);
}

function createMarker({ index, name, deskState, radius, hitRadius, hasLabel }) {
  const characters = [...name];
  const label = characters.length > MAX_LABEL_LENGTH ? `${characters.slice(0, MAX_LABEL_LENGTH - 1).join("")}…` : name;
  return createSvg("g", { class: `desk ${deskState}`, role: "img", "data-shape": index },
    createSvg("title", {}, `${name}: ${deskState}`),
    createSvg("circle", { r: hitRadius }),
    ...createIconPaths(deskState, { transform: `scale(${radius / ICON_RADIUS})` }),
    hasLabel ? createSvg("text", { y: radius + 13 }, label) : "");
}

function renderMarkers({ layout, state, camera, draft, viewport }) {
  const savedNames = new Map(draft?.entries.map(({ before, after }) => [after, before?.name ?? null]));
  const desks = (draft ?? layout).shapes.flatMap((shape, index) => (shape.type !== "desk" || shape.camera !== camera ? [] : {
    index,
    name: shape.name,
    point: shape.points[0],
    deskState: getDeskState(state, draft ? savedNames.get(shape) ?? "" : shape.name),
    isSelected: shape === draft?.selectedShape,
  }));
  if (!updateRenderKey("desk-markers", [desks, viewport.toPixel([0, 0]), viewport.pixelsPerUnit])) return;
  const spacingPixels = getSpacingPixels(desks.map(({ point }) => point), viewport.pixelsPerUnit);
  const radius = Math.min(Math.max(Math.round(0.84 * spacingPixels) / 2, MIN_RADIUS_PIXELS), MAX_RADIUS_PIXELS);
  const labelLength = Math.min(Math.max(...desks.map(({ name }) => name.length)), MAX_LABEL_LENGTH);
  const hasLabels = spacingPixels >= Math.max(labelLength * LABEL_CHARACTER_PIXELS, 4 * MAX_RADIUS_PIXELS);
  const hitRadius = spacingPixels > 2 * MAX_HIT_RADIUS_PIXELS ? MAX_HIT_RADIUS_PIXELS : radius * 1.2;
  // A marker that has only moved is reused, which keeps dragging smooth.
  markers = desks.map(({ point, isSelected, ...desk }, markerIndex) => {
    const appearance = { ...desk, radius, hitRadius, hasLabel: hasLabels || isSelected };
    const marker = updateRenderKey(markerIndex, appearance) || !markers[markerIndex] ? createMarker(appearance) : markers[markerIndex];
    const transform = formatTranslation(viewport.toPixel(point));
    if (marker.getAttribute("transform") !== transform) marker.setAttribute("transform", transform);
    return marker;
  });
  const layer = getElement("desk-markers");
  if (layer.childElementCount !== markers.length || markers.some((marker) => !marker.isConnected)) layer.replaceChildren(...markers);
}

function renderCard({ layout, state }) {
  const desks = layout.shapes.filter(({ type }) => type === "desk").map(({ name }) => [name, getDeskState(state, name)]);
  const isListOpen = getElement("desk-details").open;
  getElement("desks").hidden = !desks.length;
  if (state) getElement("desk-settings").hidden = !state.has_token;
  if (updateRenderKey("desk-hold", layout.desk_hold)) getElement("desk-hold").value = layout.desk_hold;
  if (!updateRenderKey("desks", [desks, state?.free_desks, state?.count == null, isListOpen])) return;
  const counts = Object.fromEntries(STATES.map((key) => [key, desks.filter(([, value]) => value === key).length]));
  const freeCount = state?.free_desks ?? null;
  getElement("desks").classList.toggle("unknown", freeCount === null);
  updateChildren("free-desk-count", freeCount ?? "Unknown");
  updateChildren("desk-total", freeCount === null ? "" : `${counts.unknown ? "or more, " : ""}of ${desks.length}`);
  updateChildren("desk-legend", ...STATES.map((key) => createHtml("span", {}, createIcon(key), `${counts[key]} ${key}`)));
  getElement("desk-note").hidden = !counts.unknown || state?.count == null;
  const collator = new Intl.Collator(undefined, { numeric: true });
  updateChildren("desk-states", ...(isListOpen ? desks : []).sort(([a], [b]) => collator.compare(a, b))
    .map(([name, key]) => createHtml("li", { "aria-label": `${name}: ${key}` }, createIcon(key), name)));
}

async function saveHold(event) {
  event.preventDefault();
  updateChildren("desk-hold-error");
  updateChildren("desk-hold-status");
  try {
    const { hold } = await fetchJson("desk-hold", {}, { timeoutSeconds: 20, body: { hold: getElement("desk-hold").value } });
    updateChildren("desk-hold-status", `Saved: ${hold}.`);
  } catch (error) {
    updateChildren("desk-hold-error", ...formatMessage(`Not saved: ${describeError(error)}.`));
  }
}

export function initialize(model, renderPage) {
  getElement("desk-details").addEventListener("toggle", renderPage);
  getElement("desk-hold-form").addEventListener("submit", saveHold);
}

export function render(model) {
  renderMarkers(model);
  renderCard(model);
}
