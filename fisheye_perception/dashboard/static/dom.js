// DOM and SVG helpers. User-supplied text enters the page only through these, as text nodes.

export const getElement = (id) => document.getElementById(id);

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter((child) => child !== ""));
  return element;
}

export const createHtml = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

export const createSvg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Replaces only the children that differ, which preserves focus, text selection and screen reader state.
export function updateChildren(parentId, ...children) {
  const parent = getElement(parentId);
  const focusedKey = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  const nodes = children.filter((child) => child !== "")
    .map((child) => (child instanceof Node ? child : new Text(child)));
  nodes.forEach((node, index) => {
    const existingNode = parent.childNodes[index];
    if (!existingNode) parent.append(node);
    else if (!existingNode.isEqualNode(node)) existingNode.replaceWith(node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
  if (focusedKey) parent.querySelector(`[data-key="${focusedKey}"]`)?.focus({ preventScroll: true });
}

// Calls `handler` with the value of the clicked button.
export function addButtonGroupListener(groupId, handler) {
  getElement(groupId).addEventListener("click", (event) => {
    const button = event.target.closest("button");
    if (button) handler(button.value);
  });
}

export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);

// Server messages enclose config keys and commands in backticks.
export const formatMessage = (text) =>
  capitalize(text).split("`").map((part, index) => (index % 2 ? createHtml("code", {}, part) : part));

export const formatDateTime = (unixSeconds) =>
  new Date(unixSeconds * 1000).toLocaleString([], { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });

export const formatPath = (points) => "M" + points.map(([x, y]) => `${x.toFixed(1)} ${y.toFixed(1)}`).join("L");

export const formatTranslation = ([x, y]) => `translate(${x.toFixed(1)} ${y.toFixed(1)})`;

// Returns the smallest of ..., 0.5, 1, 2, 5, 10, ... that is at least `minStep`.
export function chooseTickStep(minStep) {
  const magnitude = 10 ** Math.floor(Math.log10(minStep));
  return magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude >= minStep);
}
