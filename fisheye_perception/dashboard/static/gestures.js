// Pointer and keyboard input on the plan, and the handles of vertices and poses.
//
// `model.tool` is the active setup tool, or null. It may have:
//   onTap(point)       receives floor meters, or normalized coordinates in a camera's image;
//   getPoseKey(point)  returns the key of the pose that a drag from `point` moves, if any;
//   isModified         whether it has unsaved changes;
//   points             floor points that the fitted view includes;
//   poses              unsaved `{ position: [x, y, z], yaw }` by camera name.
import { createSvg, formatPath, formatTranslation, getElement, updateChildren } from "./dom.js";
import { computeDistance, wrapDegrees } from "./geometry.js";

const MOUSE_DRAG_THRESHOLD_PIXELS = 4;
const TOUCH_DRAG_THRESHOLD_PIXELS = 8;
const CLOSE_POLYGON_RADIUS_PIXELS = 12;
const FLOOR_KEY_STEP_METERS = 0.05;
const IMAGE_KEY_STEP_FRACTION = 0.005;
const KEY_STEP_DEGREES = 0.5;
const ROTATION_HANDLE_PIXELS = 64;
const WHEEL_PIXELS_PER_DOUBLING = 400;
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const plan = getElement("plan");
const poseTargets = new Map(); // the latest argument of `createPoseHandles`, by key
let mousePixel = null; // null for touch input

// The larger circle is a transparent hit area.
const createHandle = (pixel, radius, attributes) =>
  createSvg("g", { transform: formatTranslation(pixel), ...attributes },
    createSvg("circle", { r: radius + 10 }), createSvg("circle", { r: radius }));

const buildButtonAttributes = (handleType, index, label) =>
  ({ role: "button", tabindex: 0, "aria-label": label, "data-key": `${handleType}${index}`, [`data-${handleType}`]: index });

// Returns the handles that move and rotate an object on the floor. `target` has a `key` that is unique and needs no
// escaping in a selector, a `label`, a `position` in meters, a counterclockwise `yaw` in degrees, and `onChange`,
// which receives `{ position, yaw }`. Without a `yaw`, it can only be moved.
export function createPoseHandles(viewport, target) {
  const { key, label, position, yaw } = target;
  poseTargets.set(key, target);
  const center = viewport.toPixel(position.slice(0, 2));
  const radians = (yaw * Math.PI) / 180;
  const tip = [-Math.sin(radians), -Math.cos(radians)].map((value, axis) => center[axis] + value * ROTATION_HANDLE_PIXELS);
  const createPoseHandle = (action, pixel, radius, description, iconPath) => {
    const handle = createHandle(pixel, radius, {
      class: `handle pose-handle ${action}`, role: "button", tabindex: 0, "aria-label": description,
      "data-key": `${action}-${key}`, "data-pose": key, "data-action": action,
    });
    handle.append(createSvg("path", { d: iconPath }));
    return handle;
  };
  const moveHandle = createPoseHandle(
    "move", center, 12, `Move ${label}`, "M-7 0H7M0-7V7M-5-2l-2 2 2 2M5-2l2 2-2 2M-2-5l2-2 2 2M-2 5l2 2 2-2");
  if (yaw === undefined) return moveHandle;
  return createSvg("g", {}, createSvg("path", { class: "pose-arm", d: formatPath([center, tip]) }), moveHandle,
    createPoseHandle("rotate", tip, 10, `Turn ${label}`, "M4.5 1A4.6 4.6 0 1 1 3.5-3M4-6v3.5H.5"));
}

const roundTo = (value, digitCount) => Number(value.toFixed(digitCount));

// Calls `onChange` with the pose of `target` after a translation in meters and a rotation in degrees.
function changePose({ position, yaw = 0, onChange }, offset, degrees) {
  onChange({
    position: offset.map((delta, axis) => roundTo(position[axis] + delta, 3)),
    yaw: roundTo(wrapDegrees(yaw + degrees), 1),
  });
}

function startPoseGesture(target, action, startPoint, viewport) {
  const getDegrees = ([x, y]) => (Math.atan2(y - target.position[1], x - target.position[0]) * 180) / Math.PI;
  return (pixel) => {
    const point = viewport.fromPixel(pixel);
    if (action === "rotate") changePose(target, [0, 0], getDegrees(point) - getDegrees(startPoint));
    else changePose(target, point.map((value, axis) => value - startPoint[axis]), 0);
  };
}

// Returns whether the key was handled.
function handlePoseKeyDown({ target, key, shiftKey }) {
  const { pose, action } = target.dataset;
  if (!pose || !ARROW_DIRECTIONS[key]) return false;
  const [right, down] = ARROW_DIRECTIONS[key].map((value) => value * (shiftKey ? 10 : 1));
  if (action === "rotate") changePose(poseTargets.get(pose), [0, 0], -(right + down) * KEY_STEP_DEGREES);
  else changePose(poseTargets.get(pose), [right * FLOOR_KEY_STEP_METERS, -down * FLOOR_KEY_STEP_METERS], 0);
  return true;
}

export function renderHandles({ draft, tool, viewport }) {
  const pixels = (draft?.pendingShape ?? draft?.selectedShape)?.points.map((point) => viewport.toPixel(point)) ?? [];
  plan.classList.toggle("pannable", Boolean(draft || tool) || viewport.isTransformed);
  plan.classList.toggle("drawing", Boolean(draft?.pendingShape));
  if (!pixels.length) return updateChildren("handles");
  if (draft.pendingShape) {
    const outline = createSvg("path", { class: "pending-outline", d: formatPath(mousePixel ? [...pixels, mousePixel] : pixels) });
    return updateChildren("handles", outline, ...pixels.map((pixel) => createHandle(pixel, 6, { class: "handle" })));
  }
  const midpointHandles = (draft.canInsertVertex ? pixels : []).map((_, index) =>
    createHandle(viewport.toPixel(draft.getEdgeMidpoint(index)), 4, {
      class: "handle midpoint",
      ...buildButtonAttributes("edge", index, `Add a vertex after vertex ${index + 1}`),
    }));
  const vertexHandles = pixels.map((pixel, index) => createHandle(pixel, 7, {
    class: `handle ${index === draft.vertexIndex ? "selected" : ""}`,
    ...buildButtonAttributes("vertex", index, `Vertex ${index + 1}, at ${draft.selectedShape.points[index].join(", ")}`),
  }));
  updateChildren("handles", ...midpointHandles, ...vertexHandles);
}

function getEventPixel(event) {
  const bounds = plan.getBoundingClientRect();
  return [event.clientX - bounds.left, event.clientY - bounds.top];
}

// A tap on the first or last vertex finishes the shape; any other tap appends a vertex.
function handleDrawingTap(pixel, { draft, viewport }) {
  const endpoints = [0, -1].map((index) => draft.pendingShape.points.at(index)).filter(Boolean);
  const isNear = (point) => computeDistance(viewport.toPixel(point), pixel) < CLOSE_POLYGON_RADIUS_PIXELS;
  if (endpoints.some(isNear)) draft.finishShape();
  else draft.appendVertex(viewport.fromPixel(pixel));
}

// Returns the `onDrag` and optional `onTap` handlers for a pointer that went down on `target`.
function startGesture(target, startPixel, model) {
  const { draft, tool, viewport } = model;
  const startPoint = viewport.fromPixel(startPixel);
  const getOffset = (pixel) => viewport.fromPixel(pixel).map((value, axis) => value - startPoint[axis]);
  const panViewport = (pixel) => viewport.panBy(viewport.toPixel(startPoint).map((value, axis) => pixel[axis] - value));
  if (tool) {
    const handle = target.closest("[data-pose]");
    const poseTarget = poseTargets.get(handle?.dataset.pose ?? tool.getPoseKey?.(startPoint));
    return {
      onDrag: poseTarget ? startPoseGesture(poseTarget, handle?.dataset.action, startPoint, viewport) : panViewport,
      onTap: () => handle || tool.onTap?.(startPoint),
    };
  }
  if (!draft) return { onDrag: panViewport };
  // A double tap must not add a second desk on top of the first.
  if (draft.pendingShape?.type === "desk" && target.closest(".desk path")) return { onDrag: panViewport };
  if (draft.pendingShape) return { onDrag: panViewport, onTap: () => handleDrawingTap(startPixel, model) };
  const { vertex, edge, shape } = target.closest("[data-key], [data-shape]")?.dataset ?? {};
  if (vertex || edge) {
    if (edge) draft.insertVertex(Number(edge));
    else draft.vertexIndex = Number(vertex);
    const startVertex = draft.selectedShape.points[draft.vertexIndex];
    return { onDrag: (pixel) => draft.moveVertex(getOffset(pixel).map((delta, axis) => startVertex[axis] + delta)) };
  }
  const targetShape = draft.shapes[shape] ?? null;
  const startPoints = targetShape?.points;
  const moveShape = (pixel) => draft.moveShape(startPoints, getOffset(pixel));
  return {
    onDrag: targetShape && targetShape === draft.selectedShape ? moveShape : panViewport,
    onTap: () => draft.selectShape(targetShape),
  };
}

// Returns whether the key was handled.
function handleKeyDown(event, { draft, viewport }) {
  const { vertex, edge } = event.target.dataset;
  const direction = ARROW_DIRECTIONS[event.key];
  if (vertex) draft.vertexIndex = Number(vertex);
  if (vertex && direction) {
    const step = (draft.selectedShape.camera ? IMAGE_KEY_STEP_FRACTION : FLOOR_KEY_STEP_METERS) * (event.shiftKey ? 10 : 1);
    draft.moveVertex(draft.selectedShape.points[draft.vertexIndex]
      .map((value, axis) => value + direction[axis] * step * Math.sign(viewport.pixelsPerUnit[axis])));
  } else if (vertex && ["Delete", "Backspace"].includes(event.key) && draft.canDeleteVertex) {
    draft.deleteVertex();
  } else if (edge && ["Enter", " "].includes(event.key)) {
    draft.insertVertex(Number(edge));
  } else {
    return false;
  }
  return true;
}

// Zooms and pans with two fingers, of which one has moved from `from` to `to`.
function applyPinch(viewport, from, to, otherPixel) {
  const factor = Math.max(computeDistance(to, otherPixel), 1) / Math.max(computeDistance(from, otherPixel), 1);
  viewport.scaleBy(factor, from.map((value, axis) => (value + otherPixel[axis]) / 2));
  viewport.panBy(to.map((value, axis) => (value - from[axis]) / 2));
}

export function addGestureListeners(model, renderPage) {
  const pointerPixels = new Map(); // of the pointers that are down, by id
  let gesture = null;
  const endGesture = (event) => {
    if (!pointerPixels.delete(event.pointerId)) return;
    if (event.type === "pointerup" && gesture && !gesture.isDragging) gesture.onTap?.();
    gesture = null;
    model.viewport.isLocked = false;
    renderPage();
  };
  plan.addEventListener("pointerdown", (event) => {
    if (!model.layout || event.button || !plan.classList.contains("pannable")) return;
    const startPixel = getEventPixel(event);
    if (event.isPrimary) pointerPixels.clear();
    pointerPixels.set(event.pointerId, startPixel);
    gesture = event.isPrimary ? { startPixel, isDragging: false, ...startGesture(event.target, startPixel, model) } : null;
    model.viewport.isLocked = true;
    // Capturing redirects the click, which the plan's elements need while nothing is edited.
    if (model.draft || model.tool) plan.setPointerCapture(event.pointerId);
  });
  plan.addEventListener("pointermove", (event) => {
    const pixel = getEventPixel(event);
    const previousPixel = pointerPixels.get(event.pointerId);
    mousePixel = event.pointerType === "mouse" ? pixel : null;
    if (previousPixel) pointerPixels.set(event.pointerId, pixel);
    if (previousPixel && pointerPixels.size === 2) {
      applyPinch(model.viewport, previousPixel, pixel, [...pointerPixels.values()].find((other) => other !== pixel));
    } else if (previousPixel && gesture) {
      const threshold = mousePixel ? MOUSE_DRAG_THRESHOLD_PIXELS : TOUCH_DRAG_THRESHOLD_PIXELS;
      gesture.isDragging ||= computeDistance(pixel, gesture.startPixel) > threshold;
      if (gesture.isDragging) {
        plan.setPointerCapture(event.pointerId);
        gesture.onDrag(pixel);
      }
    }
    if (previousPixel || model.draft?.pendingShape) renderPage();
  });
  addEventListener("pointerup", endGesture);
  addEventListener("pointercancel", endGesture);
  plan.addEventListener("wheel", (event) => {
    if (!model.draft && !model.tool) return; // the page scrolls
    event.preventDefault();
    model.viewport.scaleBy(2 ** (-event.deltaY / WHEEL_PIXELS_PER_DOUBLING), getEventPixel(event));
    renderPage();
  }, { passive: false });
  plan.addEventListener("keydown", (event) => {
    if (handlePoseKeyDown(event)) {
      event.preventDefault();
      renderPage();
    } else if (model.draft?.selectedShape && handleKeyDown(event, model)) {
      event.preventDefault();
      renderPage();
      plan.querySelector(`[data-vertex="${model.draft.vertexIndex}"]`).focus({ preventScroll: true });
    }
  });
}
