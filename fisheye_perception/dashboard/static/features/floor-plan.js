// The drawing behind the floor plan: its display, its upload, and the tool that fits it to the room.
import { ApiError, describeError, fetchBlob, fetchJson } from "../api.js";
import { addButtonGroupListener, createSvg, formatMessage, formatPath, getElement, updateChildren } from "../dom.js";
import { confirmDiscard } from "../editor.js";
import { SQUARE_CORNERS, computeDistance, rotateVector, wrapDegrees } from "../geometry.js";
import { createPoseHandles } from "../gestures.js";
import { listPlacedCameras } from "../plan.js";
import { tabStore } from "../storage.js";
import { placeImage, renderFloorViews } from "./floor-views.js";

const POLL_INTERVAL_MILLISECONDS = 5000;
const CONVERSION_TIMEOUT_SECONDS = 90;
const CHUNK_BYTES = 2 ** 19;
const INITIAL_WIDTH_METERS = 20;
const WIDTH_RANGE_METERS = [0.1, 10_000];
const MAX_MARGIN_METERS = 6; // around the cameras; a drawing may show a whole story
const HINTS = {
  scale: "Select two points on the drawing, far apart, and enter the real distance between them.",
  pose: "Drag the drawing until it matches the cameras and the people, and turn it by the outer handle. " +
    "Select a point to turn it about that point.",
};

const drawingImage = createSvg("image", { preserveAspectRatio: "none" });
let description = null; // the response of api/floor-plan
let savedUrl = "";
let pollTime = -Infinity;
let hasToken = false; // `description.view_cameras` depends on it
let saveCount = 0;
let progressMessage = ""; // set while a request of the user's is in progress
let errorMessage = "";
// While fitting, `model.tool`: the `drawing`, its `url` and `uploadId` if it is new, the `step`, the
// `scalePoints` and the `pivot` in meters, and whether it `hasScale`.
let editor = null;

const computeCenter = (points) => [0, 1].map((axis) => points.reduce((sum, point) => sum + point[axis], 0) / (points.length || 1));
const getSize = ({ width, aspect_ratio: aspectRatio }) => [width, width / aspectRatio];

// Returns `point` after it is scaled and rotated about `from`, and translated with it to `to`.
function transformPoint(point, from, to, degrees, scale = 1) {
  return rotateVector(point.map((value, axis) => value - from[axis]), degrees).map((value, axis) => to[axis] + scale * value);
}

// Converts from the drawing's coordinates, which are -1 to 1 from edge to edge.
const toFloor = (drawing, point) =>
  transformPoint(getSize(drawing).map((length, axis) => (point[axis] * length) / 2), [0, 0], drawing.position, drawing.yaw);

const listCorners = (drawing) => SQUARE_CORNERS.map((corner) => toFloor(drawing, corner));

function isOnDrawing(drawing, point) {
  const offset = transformPoint(point, drawing.position, [0, 0], -drawing.yaw);
  return getSize(drawing).every((length, axis) => Math.abs(offset[axis]) <= length / 2);
}

// Moves the drawing and the points on it, so that `from` arrives at `to`.
function transformDrawing(from, to, degrees, scale = 1) {
  const { drawing } = editor;
  const transform = (point) => transformPoint(point, from, to, degrees, scale);
  const yaw = wrapDegrees(drawing.yaw + degrees);
  editor.drawing = { ...drawing, position: transform(drawing.position), width: drawing.width * scale, yaw };
  editor.scalePoints = editor.scalePoints.map(transform);
  editor.pivot = transform(editor.pivot);
  editor.isModified = true;
}

async function applyDescription(model, newDescription) {
  const { drawing } = newDescription;
  if (drawing?.checksum !== description?.drawing?.checksum) {
    const url = drawing ? URL.createObjectURL(await fetchBlob("floor-plan/drawing")) : "";
    URL.revokeObjectURL(savedUrl);
    savedUrl = url;
    if (!model.camera && !model.draft && !model.tool) model.viewport.reset();
  }
  description = newDescription;
}

async function pollDescription(model) {
  const initialSaveCount = saveCount;
  pollTime = Infinity;
  try {
    const newDescription = await fetchJson("floor-plan", {}, { timeoutSeconds: CONVERSION_TIMEOUT_SECONDS });
    if (saveCount === initialSaveCount) await applyDescription(model, newDescription);
  } catch {
    // The page reports a lost connection, and the next poll retries.
  }
  pollTime = performance.now();
}

const getRoomCenter = (model) => computeCenter(listPlacedCameras(model).map(({ position }) => position));

function openEditor(model, fields) {
  const { drawing, hasScale } = fields;
  const roomCenter = getRoomCenter(model);
  model.tool = editor = {
    ...fields,
    isModified: Boolean(fields.uploadId),
    step: hasScale ? "pose" : "scale",
    scalePoints: [[-1, 0], [1, 0]].map((point) => toFloor(drawing, point)),
    pivot: isOnDrawing(drawing, roomCenter) ? roomCenter : drawing.position,
    points: listCorners(drawing), // they do not follow a move, or the view would be refitted after each
    getPoseKey: (point) => (editor.step === "pose" && isOnDrawing(editor.drawing, point) ? "drawing" : null),
    onTap(point) {
      if (model.camera) return;
      if (editor.step === "pose") editor.pivot = point;
      else editor.scalePoints = editor.scalePoints.length === 1 ? [...editor.scalePoints, point] : [point];
    },
  };
  getElement("drawing-distance").value = "";
  model.viewport.reset();
}

function closeEditor(model) {
  if (editor.uploadId) URL.revokeObjectURL(editor.url);
  model.tool = editor = null;
  model.viewport.reset();
}

async function uploadFile(model, file) {
  const uploadId = crypto.getRandomValues(new Uint32Array(2)).join("-");
  let offset = 0;
  do {
    const isLast = offset + CHUNK_BYTES >= file.size;
    progressMessage = isLast ? "Converting…" : `Uploading… ${Math.round((100 * offset) / file.size)}%`;
    const options = { body: file.slice(offset, offset + CHUNK_BYTES), timeoutSeconds: CONVERSION_TIMEOUT_SECONDS };
    await fetchJson("floor-plan/upload", { upload_id: uploadId, offset, size: file.size }, options);
    offset += CHUNK_BYTES;
  } while (offset < file.size);
  const blob = await fetchBlob("floor-plan/drawing", { upload_id: uploadId });
  const { width, height } = await createImageBitmap(blob);
  if (model.draft || model.tool) throw new ApiError("another edit was started during the upload: upload the drawing again");
  // A revision of the same sheet keeps its placement.
  const hasScale = Math.abs(description.drawing?.aspect_ratio / (width / height) - 1) < 0.005;
  const placement = hasScale ? description.drawing : { width: INITIAL_WIDTH_METERS, position: getRoomCenter(model), yaw: 0 };
  openEditor(model, { drawing: { ...placement, aspect_ratio: width / height }, url: URL.createObjectURL(blob), uploadId, hasScale });
}

function setScale(model) {
  const text = getElement("drawing-distance").value;
  const meters = Number(text.replace(",", ".").replace(/m\s*$/, ""));
  const [start, end] = editor.scalePoints;
  if (!end) throw new ApiError("select the second point on the drawing");
  if (!(meters > 0)) throw new ApiError(`the distance is “${text}”; expected meters above 0, such as 7.5`);
  const scale = meters / computeDistance(start, end);
  const width = editor.drawing.width * scale;
  const [minWidth, maxWidth] = WIDTH_RANGE_METERS;
  if (!(width >= minWidth && width <= maxWidth)) {
    throw new ApiError(`the drawing would be ${width.toFixed(2)} m wide; expected ${minWidth} to ${maxWidth} m: check the points and the unit`);
  }
  transformDrawing(editor.pivot, editor.pivot, 0, scale);
  Object.assign(editor, { hasScale: true, step: "pose", points: listCorners(editor.drawing) });
  model.viewport.reset();
}

async function savePlacement(model, placement, uploadId) {
  progressMessage = "Saving…";
  const options = { body: { placement, upload_id: uploadId }, timeoutSeconds: CONVERSION_TIMEOUT_SECONDS };
  const newDescription = await fetchJson("floor-plan", {}, options);
  saveCount += 1;
  await applyDescription(model, newDescription);
}

async function saveEditor(model) {
  const { width, position, yaw } = editor.drawing;
  const round = (value) => Number(value.toFixed(3));
  await savePlacement(model, { width: round(width), position: position.map(round), yaw: round(yaw) }, editor.uploadId);
  closeEditor(model);
}

export function initialize(model, renderPage, selectCamera) {
  // Runs `action`, shows its error, and moves the focus if it has opened or closed the editor.
  const runAction = async (action) => {
    const previousEditor = editor;
    errorMessage = "";
    try {
      const result = action();
      renderPage();
      await result;
    } catch (error) {
      errorMessage = describeError(error);
    }
    progressMessage = "";
    if (editor && model.camera) selectCamera(null);
    renderPage();
    if (editor === previousEditor) return;
    getElement(editor ? "drawing-editor" : "drawing-upload").focus({ preventScroll: true });
  };
  const fileInput = getElement("drawing-file");
  const actionsByButtonId = {
    "drawing-upload": () => fileInput.click(),
    "drawing-adjust": () => openEditor(model, { drawing: description.drawing, hasScale: true }),
    "drawing-remove": () => confirm("Remove the drawing from this room?") && savePlacement(model, null),
    "drawing-set-scale": () => setScale(model),
    "drawing-quarter-turn": () => transformDrawing(editor.pivot, editor.pivot, -90),
    "drawing-cancel": () => confirmDiscard(model) && closeEditor(model),
    "drawing-save": () => saveEditor(model),
  };
  for (const [id, action] of Object.entries(actionsByButtonId)) getElement(id).addEventListener("click", () => runAction(action));
  addButtonGroupListener("drawing-steps", (step) => runAction(() => (editor.step = step)));
  getElement("drawing-distance").addEventListener("keydown", ({ key }) => key === "Enter" && runAction(() => setScale(model)));
  fileInput.addEventListener("change", async () => {
    if (fileInput.files.length) await runAction(() => uploadFile(model, fileInput.files[0]));
    fileInput.value = ""; // or choosing the same file again would be no change
  });
}

function createEditorHandles(viewport) {
  const { step, scalePoints, pivot, drawing } = editor;
  if (step === "pose") {
    const onChange = ({ position, yaw }) => transformDrawing(editor.pivot, position, yaw - editor.drawing.yaw);
    return [createPoseHandles(viewport, { key: "drawing", label: "the drawing", position: pivot, yaw: drawing.yaw, onChange })];
  }
  const handles = scalePoints.map((point, index) => createSvg("g", { class: "scale-point" }, createPoseHandles(viewport, {
    key: `scale-${index}`, label: `point ${index + 1}`, position: point, onChange: ({ position }) => (scalePoints[index] = position),
  })));
  return [createSvg("path", { class: "pose-arm", d: formatPath(scalePoints.map((point) => viewport.toPixel(point))) }), ...handles];
}

function renderCards({ state }) {
  const { drawing, error } = description;
  const summary = drawing
    ? `The drawing is ${getSize(drawing).map((meters) => meters.toFixed(1)).join(" × ")} m.`
    : "Show a drawing behind the people: a PDF (its first page) or an image, of up to 50 MB and 150 megapixels.";
  if (state) getElement("drawing-card").hidden = !state.has_token;
  getElement("drawing-card").classList.toggle("error", Boolean(error));
  updateChildren("drawing-status", progressMessage || summary);
  updateChildren("drawing-error", ...formatMessage(editor ? "" : errorMessage || error.replace(/^[\w.]+/, "`$&`")));
  updateChildren("drawing-upload", drawing || error ? "Replace" : "Upload a drawing");
  getElement("drawing-adjust").hidden = !drawing;
  getElement("drawing-remove").hidden = !drawing && !error;
  for (const name of ["upload", "adjust", "remove", "cancel"]) getElement(`drawing-${name}`).disabled = Boolean(progressMessage);
  getElement("drawing-editor").hidden = !editor;
  if (!editor) return;
  for (const button of getElement("drawing-steps").children) {
    button.setAttribute("aria-pressed", button.value === editor.step);
    button.disabled = button.value === "pose" && !editor.hasScale;
  }
  updateChildren("drawing-hint", HINTS[editor.step]);
  updateChildren("drawing-editor-error", ...formatMessage(errorMessage));
  getElement("drawing-scale-controls").hidden = editor.step !== "scale";
  getElement("drawing-pose-controls").hidden = editor.step !== "pose";
  getElement("drawing-save").disabled = !editor.hasScale || Boolean(progressMessage);
}

// Returns the points that the fitted view includes: the drawing as far as it is near the cameras, or their views.
function listBackgroundPoints(model, drawing, viewCameraNames) {
  const cameras = listPlacedCameras(model);
  if (!drawing) {
    return cameras.filter(({ name }) => viewCameraNames.includes(name)).flatMap(({ position, height }) =>
      [-1, 1].map((sign) => position.map((value) => value + sign * height)));
  }
  if (!cameras.length) return listCorners(drawing);
  return listCorners(drawing).map((corner) => corner.map((value, axis) => {
    const coordinates = cameras.map(({ position }) => position[axis]);
    return Math.min(Math.max(value, Math.min(...coordinates) - MAX_MARGIN_METERS), Math.max(...coordinates) + MAX_MARGIN_METERS);
  }));
}

function getBackground({ tool }) {
  const drawing = editor?.drawing ?? description.drawing;
  const isAligning = Boolean(tool?.poses || editor);
  return { drawing, isAligning, viewCameraNames: !drawing || isAligning ? description.view_cameras : [] };
}

// Precedes the plan's rendering, whose fitted view depends on the background.
export function updateBackground(model) {
  if (!description) return;
  const { drawing, viewCameraNames } = getBackground(model);
  model.hasFloorView = viewCameraNames.length > 0;
  model.backgroundPoints = editor ? [] : listBackgroundPoints(model, drawing, viewCameraNames);
}

export function render(model) {
  const { viewport, camera, state } = model;
  if (state && (state.has_token !== hasToken || performance.now() - pollTime > POLL_INTERVAL_MILLISECONDS)) {
    hasToken = state.has_token;
    pollDescription(model);
  }
  if (!description) return;
  const { drawing, isAligning, viewCameraNames } = getBackground(model);
  renderCards(model);
  getElement("floor-plan").classList.toggle("overlaid", Boolean(drawing) && isAligning);
  getElement("canvas").classList.toggle("measuring", editor?.step === "scale");
  const areViewsShown = state && !camera && editor?.step !== "scale" && !tabStore.get("isImageHidden");
  renderFloorViews(model, areViewsShown ? viewCameraNames : [], description.view_radius_per_height);
  updateChildren("drawing-handles", ...(editor && !camera ? createEditorHandles(viewport) : []));
  if (camera || !drawing) return drawingImage.remove();
  const url = editor?.uploadId ? editor.url : savedUrl;
  if (drawingImage.getAttribute("href") !== url) drawingImage.setAttribute("href", url);
  placeImage(drawingImage, viewport, getSize(drawing), drawing);
  if (!drawingImage.isConnected) getElement("drawing").append(drawingImage);
}
