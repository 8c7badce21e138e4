// "Not a person" and "The room is empty now", and the list in which they are undone.
import { describeError, fetchJson } from "../api.js";
import { addButtonGroupListener, createHtml, createSvg, formatDateTime, formatMessage, getElement, updateChildren } from "../dom.js";

const REFRESH_MILLISECONDS = 2000;
const TIMEOUT_SECONDS = 15;

const card = getElement("corrections");
let cameras = []; // each has `name`, `error`, and `corrections`, which is null if it gave no answer
let listErrors = [];
let editErrors = [];
let boxErrors = []; // of "Not a person", until the selection ends
let resultText = "";
let isEditing = false;
let nextRefreshTime = 0; // on the clock of performance.now()
let requestNumber = 0;

const formatObjectCount = (count) => `${count} ${count === 1 ? "object" : "objects"}`;

const describeCameraErrors = (entries) =>
  entries.filter(({ error }) => error).map(({ name, error }) => `Camera ${name}: ${error}.`);

const createErrors = (messages) =>
  [...new Set(messages)].map((message) => createHtml("p", { class: "error-message" }, ...formatMessage(message)));

async function refreshList() {
  const number = ++requestNumber;
  nextRefreshTime = Infinity;
  const response = await fetchJson("corrections", {}, { timeoutSeconds: TIMEOUT_SECONDS })
    .catch((error) => ({ cameras: [], error: describeError(error) }));
  if (number !== requestNumber) return;
  cameras = response.cameras;
  listErrors = response.error ? [response.error] : describeCameraErrors(cameras);
  nextRefreshTime = performance.now() + REFRESH_MILLISECONDS;
}

// Resolves to the error messages, and the names of the cameras that applied the edit.
async function sendEdit(body, renderPage) {
  [isEditing, editErrors, resultText] = [true, [], ""];
  renderPage();
  try {
    const response = await fetchJson("corrections", {}, { body, timeoutSeconds: TIMEOUT_SECONDS });
    const names = response.cameras.filter(({ error }) => !error).map(({ name }) => name);
    return { errors: describeCameraErrors(response.cameras), names };
  } catch (error) {
    return { errors: [describeError(error)], names: [] };
  } finally {
    await refreshList();
    isEditing = false;
  }
}

// Returns a row for each request that the user made, newest first.
function listRows() {
  const rows = new Map();
  for (const { name, corrections } of cameras) {
    for (const { id, timestamp, is_active: isActive } of corrections ?? []) {
      const row = rows.get(id) ?? { id, camera: name, timestamp, objectCount: 0, activeCount: 0 };
      rows.set(id, { ...row, objectCount: row.objectCount + 1, activeCount: row.activeCount + Number(isActive) });
    }
  }
  return [...rows.values()].sort((a, b) => b.timestamp - a.timestamp);
}

function createRow({ id, camera, timestamp, objectCount, activeCount }) {
  const timeText = formatDateTime(timestamp);
  const title = `${formatObjectCount(objectCount)} in ${camera}`;
  const changedText = objectCount === 1 ? "looks different now" : `${objectCount - activeCount} changed since`;
  const attributes = { type: "button", value: id, "data-key": id, "aria-label": `Undo ${title}, ${timeText}` };
  return createHtml("li", {},
    createHtml("div", {}, title, createHtml("p", { class: "muted" }, `${timeText}, ${activeCount === objectCount ? "not counted" : changedText}`)),
    createHtml("button", attributes, "Undo"));
}

function createOutline({ xywha, is_active: isActive }, { viewport, frame }) {
  const [x, y] = viewport.toPixel([xywha[0], (xywha[1] * frame.image_size[0]) / frame.image_size[1]]);
  const [width, height] = xywha.slice(2, 4).map((side) => side * viewport.pixelsPerUnit[0]);
  return createSvg("rect", {
    class: `corrected-box${isActive ? "" : " inactive"}`,
    x: -width / 2, y: -height / 2, width, height, transform: `translate(${x} ${y}) rotate(${xywha[4]})`,
  });
}

export function initialize(model, renderPage) {
  getElement("boxes").before(createSvg("g", { id: "corrected-boxes", "aria-hidden": true }));
  card.addEventListener("toggle", () => {
    [editErrors, resultText] = [[], ""];
    renderPage();
  });
  addButtonGroupListener("box-actions", async () => {
    const { camera, xywha, imageSize } = model.selectedBox;
    const box = xywha.map((value, index) => (index < 4 ? value / imageSize[0] : value));
    boxErrors = (await sendEdit({ action: "add_box", camera, box }, renderPage)).errors;
    if (!boxErrors.length) [model.selectedBox, card.open] = [null, true];
    renderPage();
  });
  getElement("correct-empty-room").addEventListener("click", async () => {
    if (!confirm("Has everyone left? Anyone still in view is not counted until they move.")) return;
    const { errors, names } = await sendEdit({ action: "add_all" }, renderPage);
    editErrors = errors;
    if (names.length) resultText = `Whatever was detected in ${names.join(", ")} is not counted while it looks the same.`;
    renderPage();
  });
  const undoCorrections = async (body) => {
    editErrors = (await sendEdit(body, renderPage)).errors;
    renderPage();
  };
  addButtonGroupListener("correction-list", (id) =>
    undoCorrections({ action: "remove", camera: listRows().find((row) => row.id === id).camera, ids: [id] }));
  getElement("undo-corrections").addEventListener("click", () =>
    confirm("Undo the corrections of every camera?") && undoCorrections({ action: "remove_all" }));
}

export function render(model) {
  if (model.state) card.hidden = !model.state.has_token;
  const isOpen = card.open && !card.hidden;
  if (isOpen && model.state && performance.now() >= nextRefreshTime) refreshList();
  if (!model.selectedBox) boxErrors = [];
  const boxButton = createHtml("button", { type: "button", class: "primary", "data-key": "correct" }, "Not a person");
  boxButton.disabled = isEditing;
  updateChildren("box-actions", ...(model.selectedBox ? [boxButton, ...createErrors(boxErrors)] : []));
  const shownCamera = isOpen && model.frame?.image_size && cameras.find(({ name }) => name === model.frame.camera);
  updateChildren("corrected-boxes", ...(shownCamera?.corrections ?? []).map((entry) => createOutline(entry, model)));
  if (!isOpen) return;
  const rows = listRows();
  const hasInvalidFile = cameras.some(({ error, corrections }) => error && corrections);
  getElement("correct-empty-room").disabled = isEditing;
  getElement("undo-corrections").hidden = rows.length < 2 && !hasInvalidFile;
  updateChildren("correction-result", resultText);
  updateChildren("correction-errors", ...createErrors([...editErrors, ...listErrors]));
  updateChildren("correction-list", ...rows.map(createRow));
}
