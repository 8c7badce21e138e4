// The shape editor's side panel.
import { ApiError, fetchJson, fetchWarnings, saveChanges } from "./api.js";
import { addButtonGroupListener, createHtml, formatMessage, getElement, updateChildren } from "./dom.js";
import { Draft, isPolygon } from "./draft.js";
import { SQUARE_CORNERS } from "./geometry.js";
import { tabStore } from "./storage.js";

const DEFAULT_SHAPE_HALF_SIZE_PIXELS = 50;
const DEFAULT_DIRECTIONS = { desk: [[0, 0]], line: [[-1, 0], [1, 0]], polygon: SQUARE_CORNERS };

const nameInput = getElement("name");
const capacityInput = getElement("zone-capacity");
const deskMenu = getElement("desk-menu");
let isSaving = false;
let isChecking = false;
let checkedKey = ""; // identifies the draft that the displayed warnings are of

const getStorageKey = ({ layout }) => `draft of ${layout.room}`;

function getAllowedShapeTypes({ layout, camera }) {
  if (camera) return ["zone", "line", "desk", "mask"];
  return layout.cameras.some(({ is_calibrated }) => is_calibrated) ? ["zone", "line", "desk"] : [];
}

function getHint(model) {
  const { pendingShape, selectedShape } = model.draft;
  const shapeTypes = getAllowedShapeTypes(model);
  if (pendingShape?.type === "desk") return `Click or tap where a person sits, to add “${pendingShape.name}”.`;
  if (selectedShape?.type === "desk") return "Drag the desk to move it. The arrow keys move it while it has the focus.";
  if (pendingShape?.type === "line") return "Click or tap the line's two endpoints. The arrow will point inward.";
  if (pendingShape) return "Click or tap each vertex, and then the first one again.";
  if (selectedShape?.type === "line") return "Drag the line or its endpoints. The arrow keys move a focused endpoint.";
  if (selectedShape) return "Drag the shape or its vertices; a midpoint adds a vertex. The arrow keys move a focused vertex.";
  if (!shapeTypes.length) return "Draw in the camera's tab. To draw on the floor, first place the camera under Camera positions.";
  if (!model.camera) return "Select a shape to edit it. Masks are drawn in a camera's tab.";
  const host = model.layout.cameras.find(({ name }) => name === model.camera).remote_host;
  if (host) return `This camera runs on ${host}: a mask takes effect once the saved room file is copied there.`;
  const cameraHint = model.layout.cameras.length > 1 ? " Other shapes here count only the people whom this camera sees." : "";
  return `A mask excludes a window, a screen or a mirror from the count.${cameraHint}`;
}

// Non-numeric input is returned as text, so that validation rejects it instead of ignoring it.
function parseCapacity(text) {
  if (!text.trim()) return null;
  return /^\s*\d+\s*$/.test(text) ? Number(text) : text;
}

function renderDetails(draft) {
  const shape = draft.selectedShape;
  getElement("details").hidden = !shape;
  if (!shape) return;
  if (nameInput.value !== shape.name) nameInput.value = shape.name;
  if (parseCapacity(capacityInput.value) !== shape.capacity) capacityInput.value = shape.capacity ?? "";
  getElement("capacity-field").hidden = shape.type !== "zone";
  getElement("reverse-line").hidden = shape.type !== "line";
  getElement("delete-vertex").hidden = !isPolygon(shape);
  getElement("delete-vertex").disabled = !draft.canDeleteVertex;
  updateChildren("delete", `Delete ${shape.type}`);
}

// Desks are listed in a menu, since there can be hundreds.
function renderShapeLists({ draft, camera }) {
  const entries = [...draft.shapes.entries()].filter(([, shape]) => shape.camera === camera);
  const { desks = [], others = [] } = Object.groupBy(entries, ([, shape]) => (shape.type === "desk" ? "desks" : "others"));
  const getLabel = (shape) => shape.name.trim() || "No name";
  getElement("shape-list").hidden = Boolean(draft.pendingShape);
  updateChildren("shape-list", ...others.map(([index, shape]) => createHtml(
    "button", { type: "button", value: index, "data-key": index, "aria-pressed": shape === draft.selectedShape }, getLabel(shape))));
  deskMenu.hidden = Boolean(draft.pendingShape) || !desks.length;
  if (deskMenu.hidden) return;
  updateChildren("desk-menu", createHtml("option", { value: "" }, `Select a desk (${desks.length})`),
    ...desks.map(([index, shape]) => createHtml("option", { value: index }, getLabel(shape))));
  const value = String(desks.find(([, shape]) => shape === draft.selectedShape)?.[0] ?? "");
  if (deskMenu.value !== value) deskMenu.value = value;
}

export function renderEditor(model) {
  const { draft } = model;
  tabStore.set(getStorageKey(model), draft && { camera: model.camera, entries: draft.entries });
  getElement("editor").hidden = !draft;
  if (model.state) getElement("edit").hidden = !model.state.has_token;
  if (!draft) return;
  const { pendingShape } = draft;
  for (const tool of getElement("tools").children) {
    tool.hidden = !getAllowedShapeTypes(model).includes(tool.value);
    tool.setAttribute("aria-pressed", pendingShape?.type === tool.value);
  }
  updateChildren("hint", getHint(model));
  getElement("drawing-controls").hidden = !pendingShape;
  if (pendingShape) {
    const isDesk = pendingShape.type === "desk";
    getElement("undo-desk").hidden = !isDesk;
    getElement("undo-desk").disabled = !draft.lastNewDesk;
    getElement("discard-drawing").classList.toggle("danger", !isDesk);
    updateChildren("discard-drawing", isDesk ? "Done" : "Discard drawing");
    updateChildren("finish-drawing", pendingShape.points.length ? "Finish" : "Insert at center");
    getElement("finish-drawing").disabled = pendingShape.points.length > 0 && !draft.canFinishShape;
  }
  renderShapeLists(model);
  renderDetails(draft);
  getElement("save").disabled = isSaving;
}

// Resumes the editing that a reload interrupted.
export function restoreDraft(model, selectCamera) {
  const { camera, entries } = tabStore.get(getStorageKey(model)) ?? {};
  if (!entries) return;
  model.draft = new Draft(entries);
  if (model.layout.cameras.some(({ name }) => [name, null].includes(camera))) selectCamera(camera);
}

// Shows what the cameras would not see after a save, or why a save would be refused.
export async function updateWarnings({ draft, layout, state }) {
  const changes = draft?.getChanges();
  const key = JSON.stringify([changes, layout?.revision, state?.has_token]);
  if (isChecking || key === checkedKey) return;
  isChecking = true;
  const warnings = !draft ? [] : await fetchWarnings(changes).catch((error) => error instanceof ApiError && [error.message]);
  isChecking = false;
  if (!warnings) return;
  checkedKey = key;
  updateChildren("warnings", ...warnings.map((text) => createHtml("p", { class: "notice warning" }, ...formatMessage(text))));
}

// A shape without vertices gets default ones at the center, which makes drawing possible by keyboard.
function finishDrawing({ draft, viewport }) {
  const shape = draft.pendingShape;
  if (!shape.points.length) {
    for (const direction of DEFAULT_DIRECTIONS[shape.type] ?? DEFAULT_DIRECTIONS.polygon) {
      const pixel = direction.map((sign, axis) => viewport.size[axis] / 2 + sign * DEFAULT_SHAPE_HALF_SIZE_PIXELS);
      draft.appendVertex(viewport.fromPixel(pixel));
    }
  }
  draft.selectShape(shape);
}

function setSaving(value) {
  isSaving = value;
  getElement("editor").inert = value;
  getElement("canvas").inert = value;
}

function describeConflict({ before, after }) {
  const subject = `someone else has ${before ? "changed" : "deleted or renamed"} the ${after.type} “${after.name}”`;
  if (JSON.stringify(before) === JSON.stringify(after)) return `${subject}, so it was not deleted. Check it, and save again`;
  return `${subject}. Save again to keep your version`;
}

async function saveDraft(model, selectCamera) {
  const { draft } = model;
  const showRefusal = (message, shape) => {
    updateChildren("save-error", ...formatMessage(`Not saved: ${message}.`));
    if (!shape) return;
    if (shape.camera !== model.camera) selectCamera(shape.camera);
    draft.selectShape(shape);
  };
  draft.finishShape();
  updateChildren("save-error");
  setSaving(true);
  try {
    const conflicts = draft.rebase((await fetchJson("layout")).shapes);
    if (conflicts.length) return showRefusal(conflicts.map(describeConflict).join("; "), conflicts[0].after);
    draft.markAsSent();
    model.layout = await saveChanges(draft.getChanges());
    model.draft = null;
  } catch (error) {
    if (error instanceof ApiError) showRefusal(error.message, draft.modifiedEntries[error.changeIndex]?.after);
    else updateChildren("save-error", "The dashboard server is not responding. Your changes are still here: save again.");
  } finally {
    setSaving(false);
  }
}

const hasUnsavedChanges = ({ draft, tool }) => Boolean(draft?.modifiedEntries.length || tool?.isModified);

// Returns whether the draft or the active tool may be closed without saving.
export const confirmDiscard = (model) => !hasUnsavedChanges(model) || confirm("Discard your unsaved changes?");

function cancelEditing(model) {
  if (confirmDiscard(model)) model.draft = null;
}

export function addEditorListeners(model, renderPage, selectCamera) {
  // `getFocusId` names the element to focus when the handler hides the focused button.
  const addListener = (id, eventType, handler, getFocusId) => getElement(id).addEventListener(eventType, async () => {
    await handler(model.draft);
    renderPage();
    if (getFocusId) getElement(getFocusId()).focus({ preventScroll: true });
  });
  addListener("edit", "click", () => {
    model.draft = new Draft();
    model.draft.rebase(model.layout.shapes);
    updateChildren("save-error");
    if (model.camera) selectCamera(model.camera);
  }, () => "editor");
  addListener("cancel", "click", () => cancelEditing(model), () => (model.draft ? "cancel" : "edit"));
  addListener("save", "click", () => saveDraft(model, selectCamera), () => (model.draft ? "save" : "edit"));
  addListener("finish-drawing", "click", () => finishDrawing(model), () => "name");
  addListener("discard-drawing", "click", (draft) => draft.deleteShape(), () => "editor");
  addListener("undo-desk", "click", (draft) => draft.undoDesk());
  addListener("desk-menu", "change", (draft) => draft.selectShape(draft.shapes[deskMenu.value] ?? null));
  addListener("name", "input", (draft) => (draft.selectedShape.name = nameInput.value));
  addListener("zone-capacity", "input", (draft) => (draft.selectedShape.capacity = parseCapacity(capacityInput.value)));
  addListener("reverse-line", "click", (draft) => draft.selectedShape.points.reverse());
  addListener("delete-vertex", "click", (draft) => draft.deleteVertex());
  addListener("delete", "click", (draft) => draft.deleteShape(), () => "editor");
  addButtonGroupListener("tools", (shapeType) => {
    model.draft.startShape(shapeType, model.camera);
    renderPage();
    getElement("finish-drawing").focus({ preventScroll: true });
  });
  addButtonGroupListener("shape-list", (index) => {
    model.draft.selectShape(model.draft.shapes[index]);
    renderPage();
  });
  addEventListener("keydown", ({ key, target }) => {
    if (!model.draft?.pendingShape) return;
    if (key === "Escape") model.draft.selectShape(null);
    if (key === "Enter" && !target.closest("button")) model.draft.finishShape();
    renderPage();
  });
  // Only a draft survives a reload, and nothing survives closing the tab.
  addEventListener("beforeunload", (event) => hasUnsavedChanges(model) && event.preventDefault());
}
