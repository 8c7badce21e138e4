// Entry point of a building's page: polls the total and the rooms while the page is visible.
import { ApiError, fetchJson } from "./api.js";
import { updateChart } from "./chart.js";
import { addButtonGroupListener, createHtml, createSvg, getElement, updateChildren } from "./dom.js";
import * as reports from "./features/reports.js";
import { renderStatus } from "./panels.js";

const POLL_INTERVAL_MILLISECONDS = 1000;
const MAX_LISTED_ROOMS = 8;
const MIN_SEARCHABLE_ROOMS = 10;
const ROOM_FILTERS = {
  all: () => true,
  occupied: (room) => room.count > 0,
  problems: (room) => room.status !== "OK" || room.over_capacity,
};

let state = null; // null unless the latest request succeeded
let connectionError = "";
let filterName = "all";

function formatNames(names) {
  const excessCount = names.length - MAX_LISTED_ROOMS;
  return names.slice(0, MAX_LISTED_ROOMS).join(", ") + (excessCount > 0 ? ` and ${excessCount} more (see Problems)` : "");
}

function formatQualifiers(isLowerBound, capacity) {
  return [isLowerBound && "or more", capacity && `of ${capacity}`].filter(Boolean).join(", ");
}

const formatFreeDesks = (freeCount, deskCount) =>
  (freeCount === null ? "Desks unknown" : `${freeCount} of ${deskCount} desks free`);

function describeStatus(room) {
  if (!room.is_valid) return ["Invalid room file", "warning"];
  if (room.paused) return ["Paused", ""];
  if (room.count === null) return ["No count", "warning"];
  if (room.over_capacity) return [room.status === "OK" ? "Over capacity" : "Over capacity, degraded", "error"];
  return room.status === "OK" ? ["OK", "success"] : ["Degraded", "warning"];
}

function createRoomItem(room, index) {
  const { count, capacity } = room;
  const [statusLabel, colorClass] = describeStatus(room);
  const values = count === null
    ? ["unknown"]
    : [createHtml("b", {}, count), ` ${formatQualifiers(room.is_lower_bound, capacity)}`];
  const meter = createSvg("svg", { class: "meter", "aria-hidden": true },
    createSvg("rect", { width: `${Math.min(count / (capacity || 1), 1) * 100}%` }));
  return createHtml("li", { class: colorClass },
    createHtml(room.url ? "a" : "div", { class: "room", ...(room.url && { href: room.url, "data-key": index }) },
      createHtml("p", {}, createHtml("span", { class: "name" }, room.name), createHtml("span", { class: "muted" }, ...values)),
      createHtml("p", {},
        createHtml("span", { class: "state" }, createHtml("i", { class: "dot" }), statusLabel),
        createHtml("span", { class: "muted" }, room.desk_count ? formatFreeDesks(room.free_desks, room.desk_count) : "")),
      capacity ? meter : ""));
}

function renderTotal(rooms) {
  const count = state?.count ?? null;
  const capacity = state?.capacity;
  getElement("occupancy").classList.toggle("unknown", count === null);
  updateChildren("count", count ?? "Unknown");
  updateChildren("capacity", count === null ? "" : formatQualifiers(state.lower_bound, capacity));
  getElement("utilization").hidden = !capacity;
  getElement("utilization").firstChild.style.width = `${capacity ? Math.min(count / capacity, 1) * 100 : 0}%`;
  const deskCount = rooms.reduce((sum, room) => sum + room.desk_count, 0);
  updateChildren("building-summary", ...[
    count !== null && `${rooms.filter(ROOM_FILTERS.occupied).length} of ${rooms.length} rooms occupied`,
    deskCount && formatFreeDesks(state.free_desks, deskCount),
  ].filter(Boolean).map((text) => createHtml("p", {}, text)));
  const notes = [["Not in the total:", state?.missing_rooms], ["Degraded:", state?.degraded_rooms]];
  updateChildren("total-notes", ...notes.filter(([, names]) => names?.length).map(([label, names]) =>
    createHtml("p", {}, createHtml("b", {}, label), ` ${formatNames(names)}`)));
  const fullRooms = rooms.filter((room) => room.over_capacity).map((room) => room.name);
  updateChildren("alert", fullRooms.length ? `Over capacity: ${formatNames(fullRooms)}` : "");
}

function renderRooms(rooms) {
  for (const button of getElement("room-filters").children) button.setAttribute("aria-pressed", button.value === filterName);
  const search = getElement("room-search");
  const normalize = (text) => text.trim().toLowerCase().replaceAll("_", " ");
  const isVisible = (room) => ROOM_FILTERS[filterName](room) && normalize(room.name).includes(normalize(search.value));
  search.hidden = rooms.length < MIN_SEARCHABLE_ROOMS && !search.value;
  updateChildren("rooms", ...rooms.map((room, index) => (isVisible(room) ? createRoomItem(room, index) : "")));
  getElement("room-list").hidden = !state;
  getElement("link-note").hidden = !rooms.some((room) => room.has_dashboard && !room.url);
}

function renderPage() {
  renderStatus(state, connectionError);
  renderTotal(state?.rooms ?? []);
  renderRooms(state?.rooms ?? []);
}

async function pollServer() {
  if (!document.hidden) {
    try {
      state = await fetchJson("state");
      connectionError = "";
    } catch (error) {
      state = null;
      connectionError = error instanceof ApiError
        ? error.message
        : "The dashboard server is not responding. Check that the building is still running.";
    }
    if (document.hidden) state = null;
    renderPage();
    updateChart(state);
  }
  setTimeout(pollServer, POLL_INTERVAL_MILLISECONDS);
}

addButtonGroupListener("room-filters", (value) => {
  filterName = value;
  renderPage();
});
getElement("room-search").addEventListener("input", renderPage);
// A hidden page does not poll, so its total would be stale when it becomes visible again.
document.addEventListener("visibilitychange", () => {
  state = null;
  renderPage();
});
reports.initialize();
pollServer();
