// Places cameras on the floor plan: by dragging and turning them, or by matching points of an image and the plan.
import { describeError, fetchJson } from "../api.js";
import {
  addButtonGroupListener, createHtml, createSvg, formatMessage, formatTranslation, getElement, updateChildren,
} from "../dom.js";
import { confirmDiscard } from "../editor.js";
import { createPoseHandles } from "../gestures.js";
import { Viewport } from "../viewport.js";

const MIN_POINT_COUNT = 3;
const UNPLACED_SPACING_METERS = 8;
const REQUEST_TIMEOUT_SECONDS = 20;
const REFIT_DELAY_MILLISECONDS = 3000;
const CROSSHAIR_PATH = "M-10 0H-3M3 0H10M0-10V-3M0 3V10";

const inputs = [...getElement("placement-fields").querySelectorAll("input")];
const movesShapesInput = getElement("placement-moves-shapes");
let session = null; // a PlacementSession while the tool is active
let loadError = "";
let hasOpenedCard = false;

const postJson = (endpoint, body) => fetchJson(endpoint, {}, { body, timeoutSeconds: REQUEST_TIMEOUT_SECONDS });
const isPlaced = (camera) => !camera.is_unplaced || camera.isModified;

// The unsaved poses. It is `model.tool`, as described in gestures.js.
class PlacementSession {
  isMatching = false;
  isSaving = false;
  pendingImagePoint = null; // awaits its floor point
  error = "";

  constructor({ cameras, shape_camera: shapeCamera }, onTap) {
    Object.assign(this, { cameras, shapeCamera, onTap });
    // Cameras without a pose start in a row beside the others.
    const positions = cameras.filter(isPlaced).map(({ pose }) => pose.position);
    let [x, y] = positions.reduce((a, b) => (a[0] > b[0] ? a : b), positions[0] ?? [0, 0]);
    for (const camera of cameras) {
      Object.assign(camera, { matches: [], fit: null });
      if (camera.is_unplaced) camera.pose.position = [(x += UNPLACED_SPACING_METERS), y, camera.pose.position[2]];
    }
    this.selectedCamera = cameras.find((camera) => camera.is_unplaced) ?? cameras[0];
  }

  get poses() {
    return Object.fromEntries(this.cameras.map(({ name, pose }) => [name, pose]));
  }

  get isModified() {
    return this.cameras.some((camera) => camera.isModified || camera.matches.length);
  }

  get modifiedCameras() {
    return this.cameras.filter((camera) => camera.isModified);
  }

  selectCamera(camera) {
    if (camera !== this.selectedCamera) Object.assign(this, { selectedCamera: camera, pendingImagePoint: null, error: "" });
  }

  // A height alone does not place a camera, whose position would be arbitrary.
  setPose(camera, pose, isHeightOnly = false) {
    this.selectCamera(camera);
    Object.assign(camera, { pose: { ...camera.pose, ...pose }, fit: null });
    camera.isModified ||= !(isHeightOnly && camera.is_unplaced);
    this.error = "";
  }

  async solvePose() {
    const camera = this.selectedCamera;
    const { matches, aspectRatio } = camera;
    camera.fit = null;
    this.error = "";
    if (matches.length < MIN_POINT_COUNT) return;
    try {
      const points = { image: matches.map(({ image }) => image), floor: matches.map(({ floor }) => floor) };
      const fit = await postJson("placement/solve", { camera: camera.name, aspect_ratio: aspectRatio, ...points });
      if (matches === camera.matches) Object.assign(camera, { pose: fit.pose, fit, isModified: true });
    } catch (error) {
      if (matches === camera.matches) this.error = describeError(error);
    }
  }
}

function getHint({ camera: viewedCamera }) {
  const { selectedCamera: camera, isMatching, pendingImagePoint } = session;
  const pointNumber = camera.matches.length + 1;
  if (isMatching && pendingImagePoint) return `Point ${pointNumber}: click or tap the same spot on the plan.`;
  if (isMatching && viewedCamera === camera.name) {
    return `Point ${pointNumber}: click or tap a spot on the floor that is also on the plan, such as a room's corner. ` +
      "It takes 3 points, and 5 to measure the tilt. Spread them out.";
  }
  const prefix = isPlaced(camera) ? "" : `${camera.name} is not placed yet. `;
  const suffix = camera.is_measured ? " This camera is calibrated: a change replaces its measured pose." : "";
  return `${prefix}Set its height, then drag and turn it until its view fits the plan. ` +
    `The arrow keys move a focused handle.${suffix}`;
}

function createPointMarker(pixel, number) {
  return createSvg("g", { class: "matched-point", transform: formatTranslation(pixel) },
    createSvg("path", { class: "halo", d: CROSSHAIR_PATH }), createSvg("path", { d: CROSSHAIR_PATH }),
    createSvg("text", { x: 8, y: -8 }, String(number)));
}

function createOverlay({ viewport, camera: viewedCamera }) {
  const { selectedCamera, pendingImagePoint, cameras, isMatching } = session;
  const createMarkers = (points) => points.map((point, index) => createPointMarker(viewport.toPixel(point), index + 1));
  if (viewedCamera) {
    const points = [...selectedCamera.matches.map(({ image }) => image), pendingImagePoint].filter(Boolean);
    return viewedCamera === selectedCamera.name ? createMarkers(points) : [];
  }
  const handles = (isMatching ? [] : cameras).map((camera, index) => createPoseHandles(viewport, {
    key: `camera-${index}`,
    label: camera.name,
    ...camera.pose,
    onChange: ({ position, yaw }) => session.setPose(camera, { position: [...position, camera.pose.position[2]], yaw }),
  }));
  return [...handles, ...createMarkers(selectedCamera.matches.map(({ floor }) => floor))];
}

function createMatchRow({ floor }, index) {
  const residual = session.selectedCamera.fit?.residuals[index];
  const text = floor.map((value) => value.toFixed(2)).join(", ") + (residual === undefined ? "" : ` · off by ${residual.toFixed(2)} m`);
  return createHtml("li", {}, createHtml("strong", {}, String(index + 1)), createHtml("span", { class: "muted" }, text),
    createHtml("button", { type: "button", value: index, "data-key": index, "aria-label": `Remove point ${index + 1}` }, "Remove"));
}

function renderTool(model) {
  const { cameras, selectedCamera, shapeCamera, isMatching, modifiedCameras } = session;
  const { pose, matches, fit } = selectedCamera;
  updateChildren("placement-cameras", ...cameras.map((camera, index) => createHtml("button",
    { type: "button", value: index, "data-key": index, "aria-pressed": camera === selectedCamera },
    camera.name + (isPlaced(camera) ? "" : " (not placed)"))));
  updateChildren("placement-hint", getHint(model));
  [...pose.position, pose.yaw].forEach((value, index) => {
    if (inputs[index] !== document.activeElement) inputs[index].value = value;
  });
  getElement("placement-fields").hidden = isMatching;
  updateChildren("placement-match", isMatching ? "Finish matching" : "Match points");
  updateChildren("placement-points", ...matches.map(createMatchRow));
  updateChildren("placement-residual",
    fit ? `The points fit within ${fit.rms_residual.toFixed(2)} m (RMS), at a height of ${pose.position[2].toFixed(2)} m.` : "");
  getElement("placement-shapes-field").hidden = !modifiedCameras.some(({ name }) => name === shapeCamera);
  updateChildren("placement-shapes-label", `Move the zones, lines and desks on the floor with ${shapeCamera}`);
  updateChildren("placement-error", ...formatMessage(session.error));
  getElement("placement-save").disabled = session.isSaving || !modifiedCameras.length;
}

export function render(model) {
  const card = getElement("placement-setup");
  const unplacedNames = model.layout.cameras.filter((camera) => camera.is_unplaced).map(({ name }) => name);
  if (model.state) card.hidden = !model.state.has_token;
  if (unplacedNames.length && !hasOpenedCard) card.open = hasOpenedCard = true;
  updateChildren("placement-summary", unplacedNames.length
    ? `Not counted until placed: ${unplacedNames.join(", ")}.`
    : "Set where each camera is on the floor plan, and how it is turned.");
  getElement("placement-start").classList.toggle("primary", unplacedNames.length > 0);
  updateChildren("placement-load-error", ...formatMessage(loadError));
  getElement("placement-tool").hidden = !session;
  updateChildren("placement", ...(session ? createOverlay(model) : []));
  if (session) renderTool(model);
  const movesShapes = session && movesShapesInput.checked && !getElement("placement-shapes-field").hidden;
  getElement("canvas").classList.toggle("placing", Boolean(session && !model.camera));
  getElement("canvas").classList.toggle("moving-shapes", Boolean(movesShapes));
}

export function initialize(model, renderPage, selectCamera) {
  // Runs `action`, and renders both before and after its requests.
  const withRender = (action) => async (...args) => {
    const result = action(...args);
    renderPage();
    await result;
    renderPage();
  };
  let floorViewport = null; // keeps the plan's zoom while an image is shown

  // Shows the image while an image point is expected, and otherwise the plan.
  function showView() {
    if (session?.isMatching && !session.pendingImagePoint) {
      if (!model.camera) [floorViewport, model.viewport] = [model.viewport, new Viewport()];
      selectCamera(session.selectedCamera.name, true);
      return;
    }
    selectCamera(null);
    if (floorViewport) model.viewport = Object.assign(floorViewport, { isLocked: false });
    floorViewport = null;
  }

  function setMatches(matches) {
    session.selectedCamera.matches = matches;
    return session.solvePose();
  }

  async function handleTap(point) {
    const { selectedCamera: camera, pendingImagePoint, isMatching } = session;
    if (!isMatching) return;
    if (model.camera === camera.name && point.every((value) => value >= 0 && value <= 1)) {
      camera.aspectRatio = model.viewport.pixelsPerUnit[0] / model.viewport.pixelsPerUnit[1];
      session.pendingImagePoint = point;
      showView();
    } else if (!model.camera && pendingImagePoint) {
      session.pendingImagePoint = null;
      showView();
      await setMatches([...camera.matches, { image: pendingImagePoint, floor: point }]);
    }
  }

  async function startSession() {
    try {
      const placement = await fetchJson("placement");
      loadError = placement.cameras.length ? "" : "every camera takes its pose from TF";
      if (loadError || model.tool || model.draft) return;
      model.tool = session = new PlacementSession(placement, withRender(handleTap));
      // Once its camera is placed on a drawing, a shape was most likely drawn on that too.
      const shapeCamera = placement.cameras.find(({ name }) => name === placement.shape_camera);
      movesShapesInput.checked = !(placement.has_drawing && shapeCamera?.is_manual);
      showView();
      renderPage();
      getElement("placement-tool").focus({ preventScroll: true });
    } catch (error) {
      loadError = describeError(error);
    }
  }

  function endSession() {
    model.tool = session = null;
    showView();
    model.viewport.reset();
    renderPage();
    getElement("placement-start").focus({ preventScroll: true });
  }

  async function savePoses() {
    const current = session;
    const poses = Object.fromEntries(current.modifiedCameras.map(({ name, pose }) => [name, pose]));
    current.isSaving = true;
    try {
      await postJson("placement", { poses, moves_shapes: movesShapesInput.checked });
      if (session === current) endSession();
      // The fitted view only grows, so it includes the old positions until it is reset without them.
      setTimeout(() => model.tool || model.draft || model.viewport.isTransformed || model.viewport.reset(), REFIT_DELAY_MILLISECONDS);
    } catch (error) {
      Object.assign(current, { error: describeError(error), isSaving: false });
    }
  }

  function applyInput({ target }) {
    if (!target.validity.valid) return;
    const { position, yaw } = session.selectedCamera.pose;
    const values = [...position, yaw].with(inputs.indexOf(target), target.valueAsNumber);
    session.setPose(session.selectedCamera, { position: values.slice(0, 3), yaw: values[3] }, target.name === "height");
  }

  getElement("placement-start").addEventListener("click", withRender(startSession));
  getElement("placement-cancel").addEventListener("click", () => confirmDiscard(model) && endSession());
  getElement("placement-save").addEventListener("click", withRender(savePoses));
  getElement("placement-fields").addEventListener("input", withRender(applyInput));
  // An invalid number is not applied, and would otherwise revert unnoticed.
  getElement("placement-fields").addEventListener("change", ({ target }) => target.reportValidity());
  getElement("placement-match").addEventListener("click", withRender(() => {
    Object.assign(session, { isMatching: !session.isMatching, pendingImagePoint: null });
    showView();
  }));
  addButtonGroupListener("placement-cameras", withRender((index) => {
    session.selectCamera(session.cameras[index]);
    showView();
  }));
  addButtonGroupListener("placement-points",
    withRender((index) => setMatches(session.selectedCamera.matches.toSpliced(Number(index), 1))));
}
