// The chart of the count over time. A sample is [start, mean, peak], a mark is
// [start, unknown seconds, degraded seconds], and times are Unix seconds.
import { fetchJson } from "./api.js";
import {
  addButtonGroupListener, chooseTickStep, createHtml, createSvg, formatMessage, formatPath, getElement, updateChildren,
} from "./dom.js";
import { formatDuration } from "./panels.js";

const MARGIN_PIXELS = { left: 30, right: 2, top: 8, bottom: 28 };
const MIN_MARK_WIDTH_PIXELS = 2;
const MARK_STRIP_PIXELS = 4;
const MARK_TYPES = [
  { column: 1, className: "partly-unknown", label: "Partly or wholly unknown", adjective: "unknown" },
  { column: 2, className: "degraded", label: "Degraded", adjective: "degraded" },
];
const DAY_SECONDS = 86400;
const TIME_INTERVALS_SECONDS = [15, 30, 60, 120, 300, 600, 1200, 1800, 3 * 3600, 6 * 3600, 12 * 3600];
const UTC_OFFSET_STEP_SECONDS = 300; // divides every UTC offset, and every longer interval
const LABEL_FONT_PIXELS = 12; // as in graphics.css
const LABEL_GAP_PIXELS = 4;
const MIN_LABEL_PITCH_PIXELS = 48;
const LIVE_REFRESH_MILLISECONDS = 1000;
const HISTORY_REFRESH_MILLISECONDS = 15000;
const HISTORY_TIMEOUT_SECONDS = 15;

const chart = getElement("chart");
const textContext = createHtml("canvas").getContext("2d");
let timeRange = null; // "live", "hour", "day" or "week"; null until the first response
let series = null;
let nextRefreshTime = 0; // on the clock of performance.now()
let capacity = null;
let cursorTime = null;

const formatTime = (timestamp, options = { hour: "numeric", minute: "2-digit" }) =>
  new Date(timestamp * 1000).toLocaleString([], options);

const getPeaks = () => series.samples.map(([, , peak]) => peak);

const getPlotWidth = (chartWidth) => chartWidth - MARGIN_PIXELS.left - MARGIN_PIXELS.right;

// Splits the samples where the count was unknown.
function splitAtGaps({ samples, step }) {
  const segments = [];
  samples.forEach((sample, index) => {
    if (!index || sample[0] - samples[index - 1][0] > step) segments.push([]);
    segments.at(-1).push(sample);
  });
  return segments;
}

// Returns the local midnights from that of the day of `start` to the first at or after `end`.
function listMidnights(start, end) {
  const date = new Date(start * 1000);
  const midnights = [date.setHours(0, 0, 0, 0) / 1000];
  while (midnights.at(-1) < end) midnights.push(date.setHours(24, 0, 0, 0) / 1000);
  return midnights;
}

// Texts are measured, because their length depends on the browser's language.
function measureText(text) {
  textContext.font = `${LABEL_FONT_PIXELS}px ${getComputedStyle(chart).fontFamily}`;
  return textContext.measureText(text).width;
}

const haveSpace = (labels, pitch) => labels.every(([, text]) => measureText(text) + 3 * LABEL_GAP_PIXELS <= pitch);

// Returns the [time, text] of each day's label, at the middle of its visible part.
function listDateLabels({ start, end }, pixelsPerSecond) {
  const midnights = listMidnights(start, end);
  const formatDays = (options) => midnights.slice(0, -1).map((midnight, index) =>
    [(Math.max(midnight, start) + Math.min(midnights[index + 1], end)) / 2, formatTime(midnight, options)]);
  const dates = formatDays({ weekday: "short", day: "numeric" });
  const labels = haveSpace(dates, DAY_SECONDS * pixelsPerSecond) ? dates : formatDays({ weekday: "short" });
  return midnights[1] - start < DAY_SECONDS / 2 ? labels.slice(1) : labels;
}

// Returns the [time, text] of round local times, at the shortest interval that has space for them.
function listTimeLabels({ start, end }, pixelsPerSecond) {
  for (const interval of TIME_INTERVALS_SECONDS.filter((seconds) => seconds * pixelsPerSecond > MIN_LABEL_PITCH_PIXELS)) {
    const options = { hour: "numeric", ...(interval < 3600 && { minute: "2-digit" }), ...(interval < 60 && { second: "2-digit" }) };
    const step = Math.min(interval, UTC_OFFSET_STEP_SECONDS);
    const labels = Array.from({ length: (end - start) / step + 1 }, (_, index) => (Math.ceil(start / step) + index) * step)
      .filter((time) => (time - new Date(time * 1000).getTimezoneOffset() * 60) % interval === 0)
      .map((time) => [time, formatTime(time, options)]);
    if (haveSpace(labels, interval * pixelsPerSecond)) return labels;
  }
  return [];
}

// A label that would leave the chart or touch its neighbor is omitted.
function createTimeAxis(timeToX, width, height) {
  const { left, top, bottom } = MARGIN_PIXELS;
  const isByDay = series.end - series.start > 2 * DAY_SECONDS;
  const pixelsPerSecond = getPlotWidth(width) / (series.end - series.start);
  let minX = left / 2;
  const labels = (isByDay ? listDateLabels : listTimeLabels)(series, pixelsPerSecond).flatMap(([time, text]) => {
    const x = timeToX(time);
    const halfWidth = measureText(text) / 2;
    if (x - halfWidth < minX || x + halfWidth > width) return [];
    minX = x + halfWidth + LABEL_GAP_PIXELS;
    return createSvg("text", { class: "time-label", x, y: height - 4, "text-anchor": "middle" }, text);
  });
  const separators = (isByDay ? listMidnights(series.start, series.end).slice(1, -1) : []).map((time) =>
    createSvg("path", { class: "grid", d: `M${Math.round(timeToX(time)) + 0.5} ${top}V${height - bottom}` }));
  return [...separators, ...labels];
}

// Steps without a sample are marked too, because a gap of one step can be narrower than the line.
function getMarks({ column }) {
  const { samples, marks, step } = series;
  const gapMarks = samples.slice(1).flatMap(([time], index) =>
    Array.from({ length: (time - samples[index][0]) / step - 1 }, (_, offset) => [time - (offset + 1) * step, step, 0]));
  return [...marks, ...gapMarks].filter((mark) => mark[column]).sort((a, b) => a[0] - b[0]);
}

// Shades the marked steps. Each type also has its own strip below the axis, so that color is not the only cue.
function createMarkElements(timeToX, axisY) {
  return MARK_TYPES.flatMap((type, index) => {
    const spans = splitAtGaps({ samples: getMarks(type), step: series.step }).map((marks) => {
      const x = timeToX(marks[0][0]);
      return [x, Math.max(timeToX(marks.at(-1)[0] + series.step) - x, MIN_MARK_WIDTH_PIXELS)];
    });
    const stripY = axisY + 2 + index * (MARK_STRIP_PIXELS + 1);
    return spans.flatMap(([x, width]) => [
      createSvg("rect", { class: `mark ${type.className}`, x, width, y: MARGIN_PIXELS.top, height: axisY - MARGIN_PIXELS.top }),
      createSvg("rect", { class: `mark-strip ${type.className}`, x, width, y: stripY, height: MARK_STRIP_PIXELS }),
    ]);
  });
}

function getCaption() {
  const isLive = timeRange === "live";
  if (cursorTime !== null) {
    const start = series.start + Math.floor((cursorTime - series.start) / series.step) * series.step;
    const [, mean, peak] = series.samples.find(([time]) => time === start) ?? [];
    const label = formatTime(start, isLive ? { timeStyle: "medium" } : { weekday: "short", hour: "numeric", minute: "2-digit" });
    if (mean === undefined) return `${label}: unknown`;
    const mark = series.marks.find(([time]) => time === start) ?? [];
    const notes = MARK_TYPES.filter(({ column }) => mark[column]).map(({ column, adjective }) =>
      (isLive ? adjective : `${adjective} for ${formatDuration(mark[column])}`));
    return [isLive ? `${label}: ${mean}` : `${label}: mean ${mean.toFixed(1)}, peak ${peak}`, ...notes].join(", ");
  }
  if (isLive) return "Each second of the last few minutes. Gaps are unknown.";
  if (!series.samples.length) return `${series.unavailable_reason || "no counts in this time range"}.`;
  return `The line is the mean, and the shaded area the peak (maximum ${Math.max(...getPeaks())}). Gaps are unknown.`;
}

function renderChart() {
  for (const button of getElement("time-ranges").children) button.setAttribute("aria-pressed", button.value === timeRange);
  const { width, height } = chart.getBoundingClientRect();
  if (!series || !width) return updateChildren("chart");
  const { left, top, bottom } = MARGIN_PIXELS;
  const maxPeak = Math.max(1, ...getPeaks());
  const plottedCapacity = capacity <= 3 * maxPeak ? capacity : null; // a much higher one would flatten the curve
  const tickStep = chooseTickStep(Math.max(maxPeak, plottedCapacity, 4) / 4);
  const axisMax = Math.ceil(Math.max(maxPeak, plottedCapacity) / tickStep) * tickStep;
  const timeToX = (time) => left + ((time - series.start) / (series.end - series.start)) * getPlotWidth(width);
  const countToY = (count) => height - bottom - (count / axisMax) * (height - bottom - top);
  const createHorizontalLine = (count, className) =>
    createSvg("path", { class: className, d: `M${left} ${Math.round(countToY(count)) + 0.5}H${width}` });

  const elements = createTimeAxis(timeToX, width, height);
  for (let count = 0; count <= axisMax; count += tickStep) {
    const label = createSvg("text", { x: left - 7, y: countToY(count) + 4, "text-anchor": "end" }, count);
    elements.push(createHorizontalLine(count, "grid"), label);
  }
  if (plottedCapacity) elements.push(createHorizontalLine(plottedCapacity, "capacity"));
  for (const segment of splitAtGaps(series)) {
    const getStepPoints = (column) => segment.flatMap((sample) =>
      [0, series.step].map((offset) => [timeToX(sample[0] + offset), countToY(sample[column])]));
    const meanSteps = getStepPoints(1);
    const peakSteps = getStepPoints(2);
    const meanCenters = segment.map(([time, mean]) => [timeToX(time + series.step / 2), countToY(mean)]);
    const meanPoints = timeRange === "live" ? meanSteps : [meanSteps[0], ...meanCenters, meanSteps.at(-1)];
    elements.push(
      createSvg("path", { class: "peak", d: `${formatPath(peakSteps)}V${countToY(0)}H${peakSteps[0][0]}Z` }),
      createSvg("path", { class: "mean", d: formatPath(meanPoints) }),
    );
  }
  elements.push(...createMarkElements(timeToX, countToY(0)));
  if (cursorTime !== null) {
    elements.push(createSvg("path", { class: "cursor", d: `M${timeToX(cursorTime)} ${top}V${countToY(0)}` }));
  }
  updateChildren("chart", ...elements);
  updateChildren("chart-caption", ...formatMessage(getCaption()));
  updateChildren("chart-legend", ...MARK_TYPES.filter((type) => getMarks(type).length).map(({ className, label }) =>
    createHtml("span", { class: className }, createHtml("i", { class: "dot" }), label)));
}

// The longest range that has enough data, given the number of samples in the last day.
function chooseInitialRange(sampleCount) {
  if (sampleCount > 6) return "day";
  return sampleCount > 1 ? "hour" : "live";
}

async function loadSeries() {
  const requestedRange = timeRange;
  nextRefreshTime = Infinity;
  const options = { timeoutSeconds: HISTORY_TIMEOUT_SECONDS };
  const response = await fetchJson("history", { range: requestedRange ?? "day" }, options).catch(() => null);
  if (timeRange !== requestedRange) return;
  const interval = requestedRange === "live" ? LIVE_REFRESH_MILLISECONDS : HISTORY_REFRESH_MILLISECONDS;
  nextRefreshTime = requestedRange ? performance.now() + interval : 0;
  if (response && !requestedRange) timeRange = chooseInitialRange(response.samples.length);
  else series = response ?? series;
  renderChart();
}

export function updateChart(state) {
  if (!state) return;
  capacity = state.capacity;
  if (performance.now() >= nextRefreshTime) loadSeries();
}

function moveCursor(time) {
  cursorTime = time === null ? null : Math.min(Math.max(time, series.start), series.end - series.step / 2);
  renderChart();
}

addButtonGroupListener("time-ranges", (value) => {
  timeRange = value;
  series = null;
  cursorTime = null;
  updateChildren("chart-caption");
  updateChildren("chart-legend");
  renderChart();
  loadSeries();
});
for (const eventType of ["pointerdown", "pointermove"]) {
  chart.addEventListener(eventType, (event) => {
    const { left, width } = chart.getBoundingClientRect();
    const fraction = (event.clientX - left - MARGIN_PIXELS.left) / getPlotWidth(width);
    if (series) moveCursor(series.start + fraction * (series.end - series.start));
  });
}
chart.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && moveCursor(null));
chart.addEventListener("focus", () => getElement("chart-caption").setAttribute("aria-live", "polite"));
chart.addEventListener("blur", () => {
  getElement("chart-caption").removeAttribute("aria-live");
  moveCursor(null);
});
chart.addEventListener("keydown", ({ key }) => {
  const direction = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (direction && series) moveCursor(cursorTime === null ? series.end : cursorTime + direction * series.step);
});
new ResizeObserver(renderChart).observe(getElement("history"));
