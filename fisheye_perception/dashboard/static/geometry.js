// Points and vectors are [x, y] arrays.

export const computeDistance = ([ax, ay], [bx, by]) => Math.hypot(ax - bx, ay - by);

// A positive angle rotates the x axis toward the y axis.
export function rotateVector([x, y], degrees) {
  const [cos, sin] = [Math.cos, Math.sin].map((evaluate) => evaluate((degrees * Math.PI) / 180));
  return [x * cos - y * sin, x * sin + y * cos];
}

// Returns the same angle from -180 to 180 degrees.
export const wrapDegrees = (degrees) => ((((degrees + 180) % 360) + 360) % 360) - 180;

export const SQUARE_CORNERS = [[-1, -1], [1, -1], [1, 1], [-1, 1]];
