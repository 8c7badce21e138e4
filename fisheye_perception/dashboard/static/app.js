// Entry point: polls the room's state while the page is visible, and renders it.
import { ApiError, fetchJson, hasStoredToken } from "./api.js";
import { imageSizes, renderImage, waitForImage } from "./camera-image.js";
import { updateChart } from "./chart.js";
import { addButtonGroupListener, createHtml, formatMessage, getElement, updateChildren } from "./dom.js";
import { addEditorListeners, renderEditor, restoreDraft, updateWarnings } from "./editor.js";
import * as boxes from "./features/boxes.js";
import * as corrections from "./features/corrections.js";
import * as desks from "./features/desks.js";
import * as floorPlan from "./features/floor-plan.js";
import * as handCounts from "./features/hand-counts.js";
import * as placement from "./features/placement.js";
import * as reports from "./features/reports.js";
import { addGestureListeners, renderHandles } from "./gestures.js";
import { renderPanels, renderStatus } from "./panels.js";
import { renderPlan } from "./plan.js";
import { tabStore } from "./storage.js";
import { Viewport } from "./viewport.js";

const POLL_INTERVAL_MILLISECONDS = 250;
const RETRY_INTERVAL_MILLISECONDS = 1000;
const SCALE_BUTTON_FACTOR = 1.4;

// Each exports `initialize(model, renderPage, selectCamera)` and `render(model)`.
const FEATURES = [floorPlan, placement, boxes, corrections, desks, handCounts, reports];

const model = {
  layout: null,
  state: null, // null unless the latest request succeeded
  connectionError: "",
  camera: null, // the selected camera's name, or null for the floor plan
  isImageRequested: false,
  frame: null, // the image on screen; see camera-image.js
  selectedBox: null, // see features/boxes.js
  hasFloorView: false, // whether the cameras' images can be shown on the floor
  backgroundPoints: [], // floor points of the drawing or the cameras' views, which the fitted view includes
  draft: null, // a Draft while editing
  tool: null, // the active setup tool; see gestures.js
  viewport: new Viewport(),
};

const buildStateQuery = () =>
  ({ ...(model.camera && { camera: model.camera }), ...(model.isImageRequested && { image: 1 }) });

const isImageShown = () => (model.camera ? model.isImageRequested : !tabStore.get("isImageHidden"));

const isCalibrated = () => model.layout.cameras.some((camera) => camera.is_calibrated);

// Once the user has hidden the image, only they show it again.
function selectCamera(camera, isImageRequested = Boolean(camera) && !tabStore.get("isImageHidden")) {
  if (camera !== model.camera) {
    model.viewport.reset();
    model.draft?.selectShape(null);
    if (model.state) model.state.positions = null;
  }
  if (model.state) model.state.image = null;
  Object.assign(model, { camera, isImageRequested });
}

function getCanvasMessage() {
  const { state, camera } = model;
  if (state?.image?.unavailable_reason) return state.image.unavailable_reason;
  if (model.frame) return "";
  if (state?.count == null) return "Positions are unknown";
  return camera || model.tool || isCalibrated() ? "" : "Positions are approximate: the camera is not calibrated";
}

function renderPage() {
  const { layout, state, camera, draft } = model;
  renderStatus(state, model.connectionError);
  if (!layout) return;
  floorPlan.updateBackground(model);
  getElement("token-notice").hidden = !state || state.has_token || !hasStoredToken();
  const isEditing = Boolean(draft || model.tool);
  const hasModeChanged = isEditing !== document.body.classList.contains("editing");
  document.body.classList.toggle("editing", isEditing);
  document.body.classList.toggle("image-requested", model.isImageRequested);
  updateChildren("tabs", ...[null, ...layout.cameras.map(({ name }) => name)].map((name, index) => createHtml(
    "button", { type: "button", value: name ?? "", "data-key": index, "aria-pressed": name === camera }, name ?? "Floor")));
  getElement("image-toggle").hidden = !camera && !model.hasFloorView;
  updateChildren("image-toggle", isImageShown() ? "Hide image" : "Show image");
  renderImage(model, renderPage);
  updateChildren("canvas-message", ...formatMessage(getCanvasMessage()));
  renderPanels(layout, state);
  renderEditor(model);
  const calibratedSize = layout.cameras.find(({ name }) => name === camera)?.image_size;
  renderPlan(model, imageSizes.get(camera) ?? calibratedSize ?? [1, 1]);
  renderHandles(model);
  for (const feature of FEATURES) feature.render(model);
  // On a phone, the button that starts or ends editing is far from the plan.
  if (hasModeChanged) getElement("plan-card").scrollIntoView({ block: "nearest" });
}

async function loadLayout() {
  const isFirstLoad = !model.layout;
  model.layout = await fetchJson("layout");
  const { cameras, shapes } = model.layout;
  const prefersFloor = isCalibrated() || model.layout.has_drawing
    ? !shapes.some((shape) => shape.camera && shape.type !== "mask")
    : shapes.some((shape) => !shape.camera);
  if (isFirstLoad || !cameras.some(({ name }) => [name, null].includes(model.camera))) {
    selectCamera(prefersFloor ? null : cameras[0].name, false);
  }
  if (isFirstLoad) restoreDraft(model, selectCamera);
}

async function loadState() {
  // After a connection error, a different room may be serving this port.
  if (!model.layout || model.connectionError) await loadLayout();
  const query = buildStateQuery();
  const state = await fetchJson("state", query);
  if (state.revision !== model.layout.revision) await loadLayout();
  if (JSON.stringify(query) !== JSON.stringify(buildStateQuery())) state.positions = state.image = null;
  if (state.positions?.image_size) imageSizes.set(model.camera, state.positions.image_size);
  model.state = document.hidden ? null : state;
  model.connectionError = "";
}

async function pollServer() {
  if (!document.hidden) {
    try {
      await loadState();
      await waitForImage(model, renderPage);
    } catch (error) {
      model.state = null;
      model.connectionError = error instanceof ApiError
        ? error.message
        : "The dashboard server is not responding. Check that the room is still running.";
    }
    renderPage();
    updateChart(model.state);
    updateWarnings(model);
  }
  setTimeout(pollServer, model.state || document.hidden ? POLL_INTERVAL_MILLISECONDS : RETRY_INTERVAL_MILLISECONDS);
}

function addClickListener(id, handler) {
  getElement(id).addEventListener("click", () => {
    handler();
    renderPage();
  });
}

addButtonGroupListener("tabs", (name) => {
  selectCamera(name || null);
  renderPage();
});
addClickListener("image-toggle", () => {
  tabStore.set("isImageHidden", isImageShown());
  selectCamera(model.camera);
});
addClickListener("scale-up", () => model.viewport.scaleBy(SCALE_BUTTON_FACTOR));
addClickListener("scale-down", () => model.viewport.scaleBy(1 / SCALE_BUTTON_FACTOR));
addClickListener("scale-reset", () => model.viewport.reset());
// A hidden page does not poll, so its count would be stale when it becomes visible again.
document.addEventListener("visibilitychange", () => {
  model.state = null;
  renderPage();
});
new ResizeObserver(() => requestAnimationFrame(renderPage)).observe(getElement("canvas"));
addGestureListeners(model, renderPage);
addEditorListeners(model, renderPage, selectCamera);
for (const feature of FEATURES) feature.initialize(model, renderPage, selectCamera);
pollServer();
