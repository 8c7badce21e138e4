// The unsaved state of the shape editor. It does not access the DOM.

const MAX_VERTICES = 200;

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

// Rounds to centimeters on the floor, and clamps to the normalized bounds in an image.
const snapPoint = (point, { camera }) =>
  point.map((value) => Number(camera ? clamp(value, 0, 1).toFixed(4) : value.toFixed(2)));

// A shape of any other type is a polygon.
const FIXED_POINT_COUNTS = { desk: 1, line: 2 };

export const isPolygon = ({ type }) => !(type in FIXED_POINT_COUNTS);

export const isComplete = ({ type, points }) => points.length >= (FIXED_POINT_COUNTS[type] ?? 3);

// Names must be unique among siblings: one type and, for masks, one camera.
const areSiblings = (a, b) => a.type === b.type && (a.type !== "mask" || a.camera === b.camera);

const isEqual = (a, b) => JSON.stringify(a) === JSON.stringify(b);

const trimName = (shape) => shape && { ...shape, name: shape.name.trim() };

const isModified = ({ before, after }) => !isEqual(before, trimName(after));

export class Draft {
  // An entry has a shape as saved (`before`) and as edited (`after`), either of which may be null.
  // `sent` is its `after` in the last save request, whose response may have been lost.
  constructor(entries = []) {
    this.entries = entries;
    this.selectShape(null);
  }

  get shapes() {
    return this.entries.map(({ after }) => after).filter(Boolean);
  }

  // `pendingShape` is the shape that is being drawn. It stays in `shapes` when another one is
  // selected, and selecting it resumes the drawing if it lacks vertices.
  selectShape(shape) {
    this.pendingShape = shape && !isComplete(shape) ? shape : null;
    this.selectedShape = this.pendingShape ? null : shape;
    this.vertexIndex = null;
  }

  startShape(type, camera) {
    const shape = { type, name: "", camera, points: [], capacity: null };
    const usedNames = new Set(this.entries.flatMap(({ before, after }) => [before, after])
      .filter((other) => other && areSiblings(shape, other)).map(({ name }) => name.trim()));
    // Desks continue the numbering of the last one: B-08 follows B-07.
    const lastDesk = type === "desk" ? this.shapes.findLast((other) => other.type === type) : null;
    const [, prefix, digits] = lastDesk?.name.trim().match(/^(.*?)(\d{1,6})$/) ?? ["", `${type} `, "1"];
    for (let number = Number(digits); !shape.name || usedNames.has(shape.name); number++) {
      shape.name = prefix + String(number).padStart(digits.length, "0");
    }
    this.selectShape(shape);
  }

  get canFinishShape() {
    return this.pendingShape !== null && isComplete(this.pendingShape);
  }

  appendVertex(point) {
    const shape = this.pendingShape;
    if (!shape.points.length) this.entries.push({ before: null, after: shape });
    shape.points.push(snapPoint(point, shape));
    if (shape.type === "desk") this.startShape(shape.type, shape.camera);
    else if (shape.points.length === (FIXED_POINT_COUNTS[shape.type] ?? MAX_VERTICES)) this.finishShape();
  }

  // The most recently added desk that is not saved yet, if any.
  get lastNewDesk() {
    return this.entries.findLast(({ before, after }) => !before && after?.type === "desk")?.after;
  }

  undoDesk() {
    const { type, camera } = this.pendingShape;
    this.selectShape(this.lastNewDesk);
    this.deleteShape();
    this.startShape(type, camera);
  }

  // Does nothing unless a shape with enough vertices is being drawn.
  finishShape() {
    if (this.canFinishShape) this.selectShape(this.pendingShape);
  }

  moveVertex(point) {
    this.selectedShape.points[this.vertexIndex] = snapPoint(point, this.selectedShape);
  }

  moveShape(startPoints, offset) {
    const shape = this.selectedShape;
    const [dx, dy] = offset.map((delta, axis) => {
      const coordinates = startPoints.map((point) => point[axis]);
      return shape.camera ? clamp(delta, -Math.min(...coordinates), 1 - Math.max(...coordinates)) : delta;
    });
    shape.points = startPoints.map(([x, y]) => snapPoint([x + dx, y + dy], shape));
  }

  get canInsertVertex() {
    return isPolygon(this.selectedShape) && this.selectedShape.points.length < MAX_VERTICES;
  }

  // Edge `edgeIndex` connects the vertex of that index to the next one.
  getEdgeMidpoint(edgeIndex) {
    const { points } = this.selectedShape;
    const nextPoint = points[(edgeIndex + 1) % points.length];
    return points[edgeIndex].map((value, axis) => (value + nextPoint[axis]) / 2);
  }

  insertVertex(edgeIndex) {
    this.vertexIndex = edgeIndex + 1;
    this.selectedShape.points.splice(this.vertexIndex, 0, snapPoint(this.getEdgeMidpoint(edgeIndex), this.selectedShape));
  }

  get canDeleteVertex() {
    return this.vertexIndex !== null && this.selectedShape.points.length > 3;
  }

  deleteVertex() {
    this.selectedShape.points.splice(this.vertexIndex, 1);
    this.vertexIndex %= this.selectedShape.points.length;
  }

  deleteShape() {
    const entry = this.entries.find(({ after }) => after === (this.pendingShape ?? this.selectedShape));
    if (entry) entry.after = null;
    this.selectShape(null);
  }

  get modifiedEntries() {
    return this.entries.filter(isModified);
  }

  // One change for each of `modifiedEntries`.
  getChanges() {
    return this.modifiedEntries.map(({ before, after }) => ({ before, after: trimName(after) }));
  }

  markAsSent() {
    for (const entry of this.modifiedEntries) entry.sent = structuredClone(trimName(entry.after));
  }

  // Makes `savedShapes` the base of the draft. Returns the entries that both sides have changed:
  // these keep the user's version, except that a shape which the user deleted is restored.
  rebase(savedShapes) {
    const remainingShapes = [...savedShapes];
    const takeShape = (predicate) => {
      const index = remainingShapes.findIndex(predicate);
      return index < 0 ? null : remainingShapes.splice(index, 1)[0];
    };
    const takeEqualShape = (shape) => shape && takeShape((other) => other.name === shape.name && isEqual(other, shape));
    const outdatedEntries = this.entries.filter((entry) => {
      const shape = takeEqualShape(entry.sent) ?? takeEqualShape(entry.before);
      if (shape) entry.before = shape;
      return entry.before && !shape;
    });
    const conflicts = outdatedEntries.filter((entry) => {
      const wasModified = isModified(entry);
      entry.before = takeShape((other) => areSiblings(other, entry.before) && other.name === entry.before.name);
      const isConflict = wasModified && isModified(entry);
      if (!wasModified || !entry.after) entry.after = structuredClone(entry.before);
      return isConflict;
    });
    this.entries.push(...remainingShapes.map((before) => ({ before, after: structuredClone(before) })));
    if (this.selectedShape && !this.shapes.includes(this.selectedShape)) this.selectShape(null);
    return conflicts;
  }
}
