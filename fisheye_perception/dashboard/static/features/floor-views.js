// The cameras' top-down views of the floor, which are held only in this page's memory.
import { fetchBlob } from "../api.js";
import { createSvg, formatPath, getElement } from "../dom.js";
import { SQUARE_CORNERS } from "../geometry.js";
import { getOwnValue } from "../panels.js";
import { listPlacedCameras } from "../plan.js";

const REFRESH_INTERVAL_MILLISECONDS = 60_000;
const RETRY_INTERVAL_MILLISECONDS = 1000; // shorter than the server keeps its subscription
const MAX_PENDING_VIEWS = 3; // with more, each subscription would expire before its retry
const ATTEMPTS_PER_ROUND = 10; // after these, other views have priority
const MAX_AGE_MILLISECONDS = 2 * REFRESH_INTERVAL_MILLISECONDS;

const views = new Map(); // by camera name
let isLoading = false;
let createdViewCount = 0;

// Places an SVG image of `size` meters. `position` is that of its center.
export function placeImage(image, viewport, size, { position, yaw }) {
  const [width, height] = size.map((meters) => meters * viewport.pixelsPerUnit[0]);
  const transform = `translate(${viewport.toPixel(position).join(" ")}) rotate(${-yaw})`;
  for (const [name, value] of Object.entries({ x: -width / 2, y: -height / 2, width, height, transform })) {
    if (image.getAttribute(name) !== String(value)) image.setAttribute(name, value);
  }
}

// Returns the convex polygon in which `center` is nearer than all `otherCenters`, within a square.
function computeVoronoiCell(center, otherCenters, halfSide) {
  const square = SQUARE_CORNERS.map((signs) => signs.map((sign, axis) => center[axis] + sign * halfSide));
  const getSquaredDistance = (a, b) => (a[0] - b[0]) ** 2 + (a[1] - b[1]) ** 2;
  return otherCenters.reduce((polygon, other) => polygon.flatMap((vertex, index) => {
    const nextVertex = polygon[(index + 1) % polygon.length];
    const [excess, nextExcess] = [vertex, nextVertex]
      .map((point) => getSquaredDistance(point, center) - getSquaredDistance(point, other));
    const crossing = vertex.map((value, axis) => value + ((nextVertex[axis] - value) * excess) / (excess - nextExcess));
    return [...(excess <= 0 ? [vertex] : []), ...(excess * nextExcess < 0 ? [crossing] : [])];
  }), square);
}

function createView() {
  const id = `floor-view-${createdViewCount++}`;
  const outline = createSvg("path");
  const image = createSvg("image");
  const group = createSvg("g", { "clip-path": `url(#${id})` }, createSvg("clipPath", { id }, outline), image);
  return { outline, image, group, url: "", loadTime: -Infinity, requestTime: -Infinity, attemptCount: 0 };
}

function clearView(view) {
  URL.revokeObjectURL(view.url);
  view.url = "";
  view.group.remove();
}

// Loads one view at a time, so that many cameras do not delay the count or the page's other requests.
async function loadView(name, view) {
  isLoading = true;
  view.requestTime = performance.now();
  view.attemptCount += 1;
  const blob = await fetchBlob("floor-plan/view", { camera: name }).catch(() => null);
  isLoading = false;
  if (!blob?.size || views.get(name) !== view) return;
  URL.revokeObjectURL(view.url);
  Object.assign(view, { url: URL.createObjectURL(blob), loadTime: performance.now(), attemptCount: 0 });
  view.image.setAttribute("href", view.url);
}

function loadNextView(now) {
  const getRound = ([, view]) => Math.floor(view.attemptCount / ATTEMPTS_PER_ROUND);
  const entry = [...views].filter(([, view]) => now - view.loadTime > REFRESH_INTERVAL_MILLISECONDS)
    .sort((a, b) => getRound(a) - getRound(b))
    .slice(0, MAX_PENDING_VIEWS)
    .find(([, view]) => now - view.requestTime > RETRY_INTERVAL_MILLISECONDS);
  if (entry) loadView(...entry);
}

// Shows the views of `cameraNames`, and discards all others.
export function renderFloorViews(model, cameraNames, radiusPerHeight) {
  const { viewport, state } = model;
  const now = performance.now();
  const cameras = listPlacedCameras(model).filter(({ name }) =>
    cameraNames.includes(name) && getOwnValue(state?.cameras, name)?.state !== "paused");
  for (const [name, view] of views) {
    const isRequested = cameras.some((camera) => camera.name === name);
    if (!isRequested || now - view.loadTime > MAX_AGE_MILLISECONDS) clearView(view);
    if (!isRequested) views.delete(name);
  }
  for (const { name } of cameras) if (!views.has(name)) views.set(name, createView());
  if (!isLoading) loadNextView(now);

  const loadedCameras = cameras.filter(({ name }) => views.get(name).url);
  const centers = loadedCameras.map(({ position }) => viewport.toPixel(position));
  loadedCameras.forEach((camera, index) => {
    const { outline, image, group } = views.get(camera.name);
    const radius = radiusPerHeight * camera.height;
    const path = formatPath(computeVoronoiCell(centers[index], centers.toSpliced(index, 1), radius * viewport.pixelsPerUnit[0]));
    if (outline.getAttribute("d") !== path) outline.setAttribute("d", path);
    placeImage(image, viewport, [2 * radius, 2 * radius], camera);
    if (!group.isConnected) getElement("floor-views").append(group);
  });
}
