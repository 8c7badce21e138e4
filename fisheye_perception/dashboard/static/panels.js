// The count, the status badge and the lists beside the plan. `state` is null without a connection.
import { capitalize, createHtml, formatMessage, getElement, updateChildren } from "./dom.js";

const DARK_ROOM_NOTE = "Too dark to see. The room was empty when its lights went off, and the image has not changed.";
const ZONE_COLOR_COUNT = 5;
const STATUS_BADGES = { OK: ["OK", "success"], DEGRADED: ["Degraded", "warning"], UNKNOWN: ["Unknown", ""] };
export const CAMERA_STATE_CLASSES = { live: "success", warning: "warning", dark: "warning", down: "error" };

// Plain indexing would return an inherited property for a zone named "constructor".
export const getOwnValue = (object, key) => (object && Object.hasOwn(object, key) ? object[key] : null);

export const getZoneColorClass = (zone, index) =>
  (zone?.over_capacity ? "error" : `zone-color-${index % ZONE_COLOR_COUNT}`);

export function formatDuration(durationSeconds) {
  const minutes = Math.floor(durationSeconds / 60);
  if (!minutes) return `${Math.floor(durationSeconds)} s`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

const createRow = (colorClass, name, values, description = "") =>
  createHtml("li", { class: colorClass },
    createHtml("span", { class: "name" }, createHtml("i", { class: "dot" }), name),
    createHtml("span", { class: "muted" }, ...values),
    createHtml("p", { class: "muted" }, ...formatMessage(description)));

function createZoneRow({ name, capacity }, index, state) {
  const zone = getOwnValue(state?.zones, name);
  const colorClass = getZoneColorClass(zone, index);
  if (zone?.count == null) return createRow(colorClass, name, ["unknown"]);
  const dwell = `Dwell ${formatDuration(zone.mean_dwell)}, longest ${formatDuration(zone.longest_dwell)}`;
  const values = [createHtml("b", {}, zone.count), capacity ? ` of ${capacity}` : ""];
  return createRow(colorClass, name, values, zone.count ? dwell : "Empty");
}

function createLineRow({ name }, state) {
  const totals = getOwnValue(state?.lines, name);
  if (!totals) return createRow("", name, ["unknown"]);
  const outwardCount = createHtml("b", { class: "outward-count" }, totals.out);
  return createRow("", name, [createHtml("b", {}, totals.in), " in ", outwardCount, " out"]);
}

function createCameraRow({ name }, state) {
  const camera = getOwnValue(state?.cameras, name) ?? { state: "unknown", reason: "" };
  const stateLabel = createHtml("span", { class: "state" }, capitalize(camera.state));
  return createRow(CAMERA_STATE_CLASSES[camera.state] ?? "", name, [stateLabel], camera.reason);
}

function renderCount(state) {
  const count = state?.count ?? null;
  const capacity = state?.capacity;
  getElement("occupancy").classList.toggle("unknown", count === null);
  getElement("occupancy").classList.toggle("error", Boolean(state?.over_capacity));
  updateChildren("count", count ?? "Unknown");
  const qualifiers = [];
  const isDarkAndEmpty = count === 0 && !state.live_cameras.length
    && Object.values(state.cameras).some((camera) => camera.state === "dark");
  updateChildren("count-note", isDarkAndEmpty ? DARK_ROOM_NOTE : "");
  if (state?.is_lower_bound) qualifiers.push("or more");
  if (capacity && count !== null) qualifiers.push(`of ${capacity}`);
  updateChildren("capacity", qualifiers.join(", "));
  getElement("utilization").hidden = !capacity;
  getElement("utilization").firstChild.style.width = `${capacity ? Math.min(count / capacity, 1) * 100 : 0}%`;
  const alertNames = Object.entries(state?.zones ?? {}).filter(([, zone]) => zone.over_capacity).map(([name]) => name);
  if (state?.over_capacity) alertNames.unshift("the room");
  updateChildren("alert", alertNames.length ? `Over capacity: ${alertNames.join(", ")}` : "");
}

export function renderStatus(state, connectionError) {
  const disconnectedBadge = connectionError ? ["No connection", "error"] : ["Connecting", ""];
  const [label, colorClass] = state ? STATUS_BADGES[state.status] : disconnectedBadge;
  getElement("status").className = `badge ${colorClass}`;
  updateChildren("status", state?.paused ? "Paused" : label);
  const messages = state ? state.fault_messages : [connectionError].filter(Boolean);
  updateChildren("notices", ...messages.map((message) =>
    createHtml("p", { class: `notice ${state ? "warning" : "error"}` }, ...formatMessage(message))));
}

export function renderPanels(layout, state) {
  const filterShapes = (type) => layout.shapes.filter((shape) => shape.type === type);
  document.title = `${layout.room}: occupancy`;
  updateChildren("room", layout.room);
  renderCount(state);
  updateChildren("zones", ...filterShapes("zone").map((shape, index) => createZoneRow(shape, index, state)));
  updateChildren("lines", ...filterShapes("line").map((shape) => createLineRow(shape, state)));
  updateChildren("cameras", ...layout.cameras.map((camera) => createCameraRow(camera, state)));
}
