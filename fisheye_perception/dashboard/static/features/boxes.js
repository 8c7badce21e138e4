// Draws the counted people and the rejected boxes over the camera's image, and lets the user select one.
import { createHtml, createSvg, formatPath, getElement, updateChildren } from "../dom.js";
import { SQUARE_CORNERS, computeDistance, rotateVector } from "../geometry.js";

const TAP_TOLERANCE_PIXELS = 12;

// Returns the displayed frame's boxes, in the form of `model.selectedBox`.
function listBoxes({ frame }) {
  return (frame?.boxes ?? []).map(({ xywha, person_id: personId }) => ({
    camera: frame.camera, timestamp: frame.timestamp, imageSize: frame.image_size, xywha, personId, isCounted: personId !== null,
  }));
}

// Returns the box in the pixels of the page.
function projectBox({ xywha: [x, y, width, height, degrees], imageSize }, viewport) {
  const scale = viewport.pixelsPerUnit[0] / imageSize[0];
  const center = viewport.toPixel([x / imageSize[0], y / imageSize[1]]);
  return { center, halfSize: [(width * scale) / 2, (height * scale) / 2], degrees };
}

// Of the boxes at `pixel`, returns the one with the nearest center, so that overlapping boxes can be selected.
function findBoxAt(pixel, model) {
  const candidates = listBoxes(model).flatMap((box) => {
    const { center, halfSize, degrees } = projectBox(box, model.viewport);
    const offset = rotateVector([pixel[0] - center[0], pixel[1] - center[1]], -degrees);
    const isInside = offset.every((value, axis) => Math.abs(value) <= halfSize[axis] + TAP_TOLERANCE_PIXELS);
    return isInside ? [{ box, distance: Math.hypot(...offset) }] : [];
  });
  return candidates.sort((a, b) => a.distance - b.distance)[0]?.box ?? null;
}

// Returns the box of the same object: by person id, or else the nearest one that no other person has.
function findSameBox(boxes, previous) {
  const getDistance = (box) => computeDistance(box.xywha, previous.xywha);
  const maxDistance = Math.min(previous.xywha[2], previous.xywha[3]) / 2;
  return boxes.find((box) => box.isCounted && box.personId === previous.personId) ?? boxes
    .filter((box) => !(box.isCounted && previous.isCounted) && getDistance(box) < maxDistance)
    .sort((a, b) => getDistance(a) - getDistance(b))[0];
}

const isSelectable = ({ frame, draft, tool }) => Boolean(frame) && !draft && !tool;

function toggleSelection(model, box) {
  const isSelected = box && model.selectedBox && String(box.xywha) === String(model.selectedBox.xywha);
  model.selectedBox = isSelected ? null : box;
}

const describeBox = ({ isCounted }) => (isCounted ? "Counted person" : "Rejected box");

function createBoxElement(box, index, model) {
  const { center, halfSize, degrees } = projectBox(box, model.viewport);
  const corners = SQUARE_CORNERS.map(([x, y]) =>
    rotateVector([x * halfSize[0], y * halfSize[1]], degrees).map((value, axis) => value + center[axis]));
  const outline = { d: `${formatPath(corners)}Z` };
  const buttonAttributes = {
    role: "button",
    tabindex: 0,
    "aria-label": `${describeBox(box)} ${index + 1}`,
    "aria-pressed": box === model.selectedBox,
    "data-key": box.isCounted ? `person${box.personId}` : `box${index}`,
    "data-box": index,
  };
  return createSvg("g", { class: `box ${box.isCounted ? "counted" : "rejected"}`, ...(isSelectable(model) && buttonAttributes) },
    createSvg("path", outline), createSvg("path", outline));
}

function createLegendItem(className, text) {
  const outline = { d: "M3 3h18v12h-18Z" };
  const swatch = createSvg("svg", { class: `box ${className}`, viewBox: "0 0 24 18", "aria-hidden": true },
    createSvg("path", outline), createSvg("path", outline));
  return createHtml("span", {}, swatch, text);
}

function createLegend(boxes, { frame, layout }) {
  if (!frame.boxes) return ["No boxes: this image has not been counted."];
  const countedCount = boxes.filter(({ isCounted }) => isCounted).length;
  const otherCount = layout.cameras.length > 1 ? frame.count - countedCount : 0;
  const otherText = `+ ${otherCount} counted without a box here: seen by another camera, or briefly hidden`;
  return [
    createLegendItem("counted", `${countedCount} counted${otherCount > 0 ? " here" : ""}`),
    createLegendItem("rejected", `${boxes.length - countedCount} rejected`),
    otherCount > 0 ? createHtml("span", {}, otherText) : "",
  ];
}

export function initialize(model, renderPage) {
  const plan = getElement("plan");
  const getClientPixel = (event) => [event.clientX, event.clientY];
  let startPixel = null;
  // Boxes are redrawn with each frame, so a tap is matched by position and not by its target.
  plan.addEventListener("pointerdown", (event) => (startPixel = event.button ? null : getClientPixel(event)));
  plan.addEventListener("pointerup", (event) => {
    if (!isSelectable(model) || !startPixel || computeDistance(startPixel, getClientPixel(event)) > TAP_TOLERANCE_PIXELS) return;
    const { left, top } = plan.getBoundingClientRect();
    toggleSelection(model, findBoxAt([event.clientX - left, event.clientY - top], model));
    renderPage();
  });
  // Scrolling on pointerup would put the button under the finger before the tap's click is dispatched.
  plan.addEventListener("click", () => model.selectedBox && getElement("box-selection").scrollIntoView({ block: "nearest" }));
  getElement("plan-card").addEventListener("keydown", (event) => {
    const box = listBoxes(model)[event.target.dataset.box];
    if (event.key === "Escape" && model.selectedBox) model.selectedBox = null;
    else if (box && ["Enter", " "].includes(event.key)) toggleSelection(model, box);
    else return;
    event.preventDefault();
    renderPage();
  });
}

export function render(model) {
  const boxes = listBoxes(model);
  const previous = isSelectable(model) && model.selectedBox?.camera === model.camera ? model.selectedBox : null;
  const selected = (model.selectedBox = previous && (findSameBox(boxes, previous) ?? previous));
  const elements = boxes.map((box, index) => createBoxElement(box, index, model));
  // A box that flickers stays selected, as an outline where it was.
  const isLost = selected && !boxes.includes(selected);
  if (isLost) elements.push(createBoxElement({ ...selected, isCounted: false }, boxes.length, model));
  updateChildren("boxes", ...elements);
  getElement("box-panel").hidden = !model.frame;
  updateChildren("box-legend", ...(model.frame ? createLegend(boxes, model) : []));
  getElement("box-selection").hidden = !selected;
  getElement("box-hint").hidden = Boolean(selected) || !boxes.length;
  updateChildren("box-description", selected ? `Selected: ${isLost ? "a box that has disappeared" : describeBox(selected).toLowerCase()}` : "");
}
