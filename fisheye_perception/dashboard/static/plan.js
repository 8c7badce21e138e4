// Renders the floor plan or a camera's image plane, with its shapes and people.
import { chooseTickStep, createSvg, formatPath, formatTranslation, getElement, updateChildren } from "./dom.js";
import { isComplete } from "./draft.js";
import { CAMERA_STATE_CLASSES, getOwnValue, getZoneColorClass } from "./panels.js";

const MIN_GRID_SPACING_PIXELS = 28;
const MAX_LABEL_LENGTH = 22;

const plan = getElement("plan");
const cameraImage = getElement("camera-image");
const textMeasurementContext = document.createElement("canvas").getContext("2d");
textMeasurementContext.font = `600 12px ${getComputedStyle(document.body).fontFamily}`;
const personMarkers = new Map();
let previousTransformKey = "";
let canvasWidth = 0;

function createFloorGrid(viewport) {
  const [width, height] = viewport.size;
  const spacingMeters = chooseTickStep(MIN_GRID_SPACING_PIXELS / viewport.pixelsPerUnit[0]);
  const spacing = spacingMeters * viewport.pixelsPerUnit[0];
  const gridOrigin = viewport.fromPixel([0, 0]).map((value) => Math.round(value / spacingMeters) * spacingMeters);
  const [firstX, firstY] = viewport.toPixel(gridOrigin);
  let gridPath = "";
  for (let x = firstX; x < width; x += spacing) gridPath += `M${Math.round(x) + 0.5} 0V${height}`;
  for (let y = firstY; y < height; y += spacing) gridPath += `M0 ${Math.round(y) + 0.5}H${width}`;
  return [
    createSvg("path", { class: "grid", d: gridPath }),
    createSvg("path", { class: "scale-bar", d: `M14 ${height - 19}v5h${spacing}v-5` }),
    createSvg("text", { x: spacing + 21, y: height - 13 }, `${Number(spacingMeters.toPrecision(1))} m`),
  ];
}

function createCameraMarker({ name, position }, viewport, state) {
  const colorClass = CAMERA_STATE_CLASSES[getOwnValue(state?.cameras, name)?.state] ?? "";
  return createSvg("g", { class: `camera ${colorClass}`, transform: formatTranslation(viewport.toPixel(position)) },
    createSvg("circle", { r: 8 }), createSvg("circle", { r: 3 }), createSvg("text", { y: -13 }, name));
}

// Positions the camera image, or draws a placeholder while it is hidden.
function renderImageBackground(viewport) {
  const [x, y] = viewport.toPixel([0, 0]);
  const [width, height] = viewport.pixelsPerUnit;
  Object.assign(cameraImage.style, { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` });
  if (!cameraImage.hidden) return updateChildren("background");
  const rings = [1 / 3, 2 / 3, 1].map((fraction) => createSvg(
    "circle", { class: "image-frame", cx: x + width / 2, cy: y + height / 2, r: (Math.min(width, height) / 2) * fraction }));
  updateChildren("background", createSvg("rect", { class: "image-frame", x, y, width, height, rx: 4 }), ...rings);
}

// `getCenter` maps the label's width to its center, in pixels.
function createLabel(text, className, getCenter) {
  const width = textMeasurementContext.measureText(text).width + 16;
  const [x, y] = getCenter(width);
  // A label that the left or right edge would cut is moved inside.
  const insideX = Math.min(Math.max(x, width / 2), canvasWidth - width / 2);
  const center = [Math.abs(insideX - x) < width ? insideX : x, y];
  return createSvg("g", { class: `label ${className}`, transform: formatTranslation(center) },
    createSvg("rect", { x: -width / 2, y: -10, width, height: 20, rx: 10 }), createSvg("text", {}, text));
}

function truncateName(name) {
  const codePoints = [...name];
  return codePoints.length > MAX_LABEL_LENGTH ? `${codePoints.slice(0, MAX_LABEL_LENGTH - 1).join("")}…` : name;
}

function createLineElements(shape, endpoints) {
  const [[startX, startY], [endX, endY]] = endpoints;
  const length = Math.hypot(endX - startX, endY - startY) || 1;
  // The inward normal points to the line's left on the screen, both on the floor and in an image.
  const [normalX, normalY] = [(endY - startY) / length, (startX - endX) / length];
  const offsetFromCenter = (inward, along = 0) =>
    [(startX + endX) / 2 + normalX * inward - normalY * along, (startY + endY) / 2 + normalY * inward + normalX * along];
  const arrowShaft = formatPath([offsetFromCenter(0), offsetFromCenter(20)]);
  const arrowHead = formatPath([offsetFromCenter(14, -5), offsetFromCenter(20), offsetFromCenter(14, 5)]);
  return {
    paths: [
      createSvg("path", { class: "hit-area", d: formatPath(endpoints) }),
      createSvg("path", { class: "outline", d: formatPath(endpoints) }),
      createSvg("path", { class: "arrow", d: arrowShaft + arrowHead }),
    ],
    labels: [
      createSvg("text", { class: "inward", transform: formatTranslation(offsetFromCenter(31)) }, "in"),
      createLabel(truncateName(shape.name), "line", (width) => offsetFromCenter(-17 - Math.abs(normalX) * (width / 2 - 10))),
    ],
  };
}

function createPolygonElements(shape, vertices, colorClass, zone) {
  const [x, y] = vertices.reduce((topLeft, vertex) => (vertex[0] + vertex[1] < topLeft[0] + topLeft[1] ? vertex : topLeft));
  const text = truncateName(shape.name) + (zone?.count == null ? "" : ` · ${zone.count}`);
  return {
    paths: [createSvg("path", { class: "outline", d: `${formatPath(vertices)}Z` })],
    labels: [createLabel(text, `${shape.type} ${colorClass}`, (width) => [x + width / 2 + 6, y + 16])],
  };
}

// Returns the shapes' labels, which are drawn in a layer above all shapes.
function renderShapes({ viewport, layout, state, camera, draft }) {
  const { shapes } = draft ?? layout;
  const zones = shapes.filter((shape) => shape.type === "zone");
  // Lines are drawn last, so that a line inside a zone can be selected.
  const visibleShapes = shapes
    .filter((shape) => shape.type !== "desk" && shape.camera === camera && shape !== draft?.pendingShape)
    .sort((a, b) => (a.type === "line") - (b.type === "line"));
  const groups = [];
  const labels = [];
  for (const shape of visibleShapes) {
    const vertices = shape.points.map((point) => viewport.toPixel(point));
    const zone = shape.type === "zone" ? getOwnValue(state?.zones, shape.name) : null;
    const colorClass = shape.type === "zone" ? getZoneColorClass(zone, zones.indexOf(shape)) : "";
    const elements = shape.type === "line" && isComplete(shape)
      ? createLineElements(shape, vertices)
      : createPolygonElements(shape, vertices, colorClass, zone);
    groups.push(createSvg("g", {
      class: `${shape.type} ${colorClass} ${shape === draft?.selectedShape ? "selected" : ""}`,
      role: "img",
      "aria-label": `${shape.type} ${shape.name}`,
      "data-shape": shapes.indexOf(shape),
    }, ...elements.paths));
    labels.push(...elements.labels);
  }
  updateChildren("shapes", ...groups);
  return labels;
}

function renderPeople(viewport, people) {
  // Markers are recreated when the viewport changes, so that only a person's own motion is animated.
  const transformKey = String([viewport.toPixel([0, 0]), viewport.pixelsPerUnit]);
  const currentIds = new Set(people.map(([id]) => id));
  for (const [id, marker] of personMarkers) {
    if (transformKey === previousTransformKey && currentIds.has(id)) continue;
    marker.remove();
    personMarkers.delete(id);
  }
  previousTransformKey = transformKey;
  const radius = viewport.size[0] < 500 ? 6 : 8;
  for (const [id, ...position] of people) {
    if (!personMarkers.has(id)) {
      const circles = [radius * 1.9, radius].map((r) => createSvg("circle", { r }));
      personMarkers.set(id, createSvg("g", { class: "person" }, ...circles));
    }
    const marker = personMarkers.get(id);
    const [x, y] = viewport.toPixel(position);
    marker.style.transform = `translate(${x}px, ${y}px)`;
    if (!marker.isConnected) getElement("people").append(marker);
  }
}

// Returns the cameras that have a position, with the unsaved poses of the active tool.
export function listPlacedCameras({ layout, tool }) {
  return layout.cameras.map((camera) => {
    const pose = getOwnValue(tool?.poses, camera.name);
    return pose ? { ...camera, position: pose.position.slice(0, 2), height: pose.position[2] ?? camera.height, yaw: pose.yaw } : camera;
  }).filter(({ position }) => position);
}

export function renderPlan(model, imageSize) {
  const { viewport, layout, state, camera, draft, tool } = model;
  const canvasSize = [getElement("canvas").clientWidth, getElement("canvas").clientHeight];
  [canvasWidth] = canvasSize;
  const people = state?.positions?.people ?? [];
  const cameras = listPlacedCameras(model);
  if (camera) {
    viewport.fitImage(canvasSize, imageSize);
    renderImageBackground(viewport);
  } else {
    const vertices = layout.shapes.filter((shape) => !shape.camera).flatMap((shape) => shape.points);
    const personPositions = draft || tool ? [] : people.map(([, ...position]) => position);
    const points = [...vertices, ...(tool?.points ?? []), ...(model.backgroundPoints ?? [])];
    viewport.fitFloor(canvasSize, cameras.map(({ position }) => position), points, personPositions);
    updateChildren("background", ...createFloorGrid(viewport));
  }
  plan.setAttribute("aria-label", camera ? `Image plane of ${camera}` : "Floor plan");
  plan.style.setProperty("--update-period", `${Math.min(Math.max(1 / layout.rate, 0.25), 1)}s`);
  plan.classList.toggle("image-visible", !cameraImage.hidden);
  const cameraMarkers = camera ? [] : cameras.map((config) => createCameraMarker(config, viewport, state));
  updateChildren("labels", ...cameraMarkers, ...renderShapes(model));
  renderPeople(viewport, cameraImage.hidden ? people : []);
}
