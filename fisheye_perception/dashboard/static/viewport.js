// The transform between floor or normalized image coordinates and pixels. Browsers render SVG in
// single precision, which is too coarse for map coordinates, so the SVG only ever receives pixels.

const DEFAULT_FLOOR_BOUNDS_METERS = [-5, -5, 5, 5];
const CAMERA_MARGIN_METERS = 2;
const POINT_MARGIN_METERS = 0.4;
const OUTLIER_DISTANCE_METERS = 30; // a person this far from every camera does not extend the bounds
const FLOOR_PADDING_PIXELS = 14;
const IMAGE_PADDING_PIXELS = 10;
const MIN_USER_SCALE = 1 / 8;
const MAX_USER_SCALE = 64;

export class Viewport {
  #userScale;
  #panOffset;
  #floorBounds; // [minX, minY, maxX, maxY]
  #center;
  isLocked = false; // keeps the floor's bounds during a drag, or the plan would move under the pointer

  constructor() {
    this.reset();
  }

  reset() {
    this.#userScale = 1;
    this.#panOffset = [0, 0];
    this.#floorBounds = [Infinity, Infinity, -Infinity, -Infinity];
  }

  get isTransformed() {
    return this.#userScale !== 1 || this.#panOffset.some(Boolean);
  }

  #extendBounds([x, y], margin) {
    if (this.isLocked) return;
    const [minX, minY, maxX, maxY] = this.#floorBounds;
    this.#floorBounds = [
      Math.min(minX, x - margin), Math.min(minY, y - margin), Math.max(maxX, x + margin), Math.max(maxY, y + margin),
    ];
  }

  #isInBounds([x, y]) {
    const [minX, minY, maxX, maxY] = this.#floorBounds;
    return x > minX && y > minY && x < maxX && y < maxY;
  }

  // The bounds only grow, and by a margin, so that the plan does not move with every update.
  fitFloor(size, cameraPositions, vertices, personPositions) {
    cameraPositions.forEach((position) => this.#extendBounds(position, CAMERA_MARGIN_METERS));
    vertices.forEach((vertex) => this.#extendBounds(vertex, POINT_MARGIN_METERS));
    const isInlier = ([x, y]) => !cameraPositions.length ||
      cameraPositions.some(([cameraX, cameraY]) => Math.hypot(x - cameraX, y - cameraY) < OUTLIER_DISTANCE_METERS);
    personPositions.filter((position) => isInlier(position) && !this.#isInBounds(position))
      .forEach((position) => this.#extendBounds(position, POINT_MARGIN_METERS));
    // The bounds are empty until the first person, if all camera poses come from TF.
    const bounds = Number.isFinite(this.#floorBounds[0]) ? this.#floorBounds : DEFAULT_FLOOR_BOUNDS_METERS;
    this.#fitBounds(size, bounds, [1, -1], FLOOR_PADDING_PIXELS);
  }

  fitImage(size, [width, height]) {
    this.#fitBounds(size, [0, 0, 1, 1], [width / height, 1], IMAGE_PADDING_PIXELS);
  }

  #fitBounds(size, [minX, minY, maxX, maxY], axisScales, padding) {
    const maxScales = [maxX - minX, maxY - minY].map((length, axis) =>
      Math.max(size[axis] - 2 * padding, 1) / Math.abs(length * axisScales[axis]));
    this.size = size;
    this.#center = [(minX + maxX) / 2, (minY + maxY) / 2];
    this.pixelsPerUnit = axisScales.map((axisScale) => axisScale * Math.min(...maxScales) * this.#userScale);
  }

  toPixel(point) {
    return point.map((value, axis) =>
      (value - this.#center[axis]) * this.pixelsPerUnit[axis] + this.size[axis] / 2 + this.#panOffset[axis]);
  }

  fromPixel(pixel) {
    return pixel.map((value, axis) =>
      (value - this.size[axis] / 2 - this.#panOffset[axis]) / this.pixelsPerUnit[axis] + this.#center[axis]);
  }

  // `anchorPixel` stays fixed. Its default is the center.
  scaleBy(factor, anchorPixel) {
    const userScale = Math.min(Math.max(this.#userScale * factor, MIN_USER_SCALE), MAX_USER_SCALE);
    const anchor = anchorPixel?.map((value, axis) => value - this.size[axis] / 2) ?? [0, 0];
    this.#panOffset = this.#panOffset.map((value, axis) => anchor[axis] + ((value - anchor[axis]) * userScale) / this.#userScale);
    this.#userScale = userScale;
  }

  panBy(pixelOffset) {
    this.#panOffset = this.#panOffset.map((value, axis) => value + pixelOffset[axis]);
  }
}
