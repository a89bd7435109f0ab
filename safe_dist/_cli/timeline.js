"use strict";
// Users' text reaches the page only through textContent and fillText.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const main = document.querySelector("main"), canvas = document.querySelector("canvas");
const pen = canvas.getContext("2d"), tip = byId("tip");
const [CALL, WAITING, PENDING, MARK, SEND, LINK, STEP] =
  ["call", "waiting", "unfinished", "mark", "send", "link", "step"].map((name) =>
    getComputedStyle(document.documentElement).getPropertyValue(`--${name}`));
const UNFINISHED = 1, MARKED = 2;
const AXIS = 24, LANE = 26, MOST_PINNED = 8, CALLS_IN_FOCUS = 24, MOST_LINKS_DRAWN = 600;

const kinds = data.kinds.map(([name, description, group, site, direction, microBatch]) =>
  ({ name, description, group, site, direction, microBatch }));
const lanes = data.lanes.map(([rank, about, blamed, end, bars, stages, steps]) => ({
  rank, about, blamed, end, stages, steps,
  bars: bars.map(([start, waiting, length, kind, position, flags]) =>
    ({ start, waiting, length, kind: kinds[kind], position, flags })),
}));
const byRank = new Map(lanes.map((lane) => [lane.rank, lane]));
const links = data.links.map(([source, send, target, receive]) => {
  const link = { source: byRank.get(source), target: byRank.get(target) };
  link.send = Object.assign(link.source.bars[send], { link });
  link.receive = Object.assign(link.target.bars[receive], { link });
  return link;
});
const hasMessages = kinds.some((kind) => kind.direction);
const GUTTER = lanes.reduce((most, lane) => Math.max(most, 24 + 6 * lane.stages.length), 84);
const total = lanes.reduce((most, lane) => Math.max(most, lane.end), 1);
// Among many ranks the blamed ones, and one other to compare them with, stay on top at full height.
const pinned = lanes.length <= 24 ? [] : [
  ...lanes.filter((lane) => lane.blamed).slice(0, MOST_PINNED),
  ...lanes.filter((lane) => !lane.blamed).slice(0, 1),
];
let from = 0, span = total, rows = [], dragged = null, hovered = null;

const plotWidth = () => main.clientWidth - GUTTER - 12;
const xOf = (time) => GUTTER + ((time - from) / span) * plotWidth();
const timeAt = (x) => from + ((x - GUTTER) / plotWidth()) * span;

function spell(microseconds) {
  const [size, unit] = [[36e8, "h"], [6e7, "min"], [1e6, "s"]].find(([s]) => microseconds >= s)
    || [1e3, "ms"];
  return `${+(microseconds / size).toPrecision(3)} ${unit}`;
}

function box(colour, left, right, top, height) {
  [left, right] = [Math.max(left, GUTTER), Math.min(right, main.clientWidth)];
  pen.fillStyle = colour;
  if (right > left) pen.fillRect(left, top, right - left, height);
}

function write(text, x, y, colour, bold) {
  pen.font = `${bold ? "bold " : ""}11px system-ui, sans-serif`;
  pen.fillStyle = colour;
  pen.fillText(text, x, y);
}

// Sends and receives overlap in time, so they take the upper and the lower half of a lane.
function band({ top, height }, bar) {
  const gap = height > 8 ? Math.max(3, height / 6) : 0, y = top + gap, h = height - 2 * gap;
  const direction = height > 8 && bar?.kind.direction;
  return direction ? [y + (direction === "recv" ? h / 2 : 0), h / 2] : [y, h];
}

function labels({ kind, flags, length }) {
  const name = kind.microBatch ? `${kind.name}, micro-batch ${kind.microBatch}` : kind.name;
  const state = flags & UNFINISHED ? `, unfinished after ${spell(length)}` : "";
  return [name + state, name, kind.microBatch || kind.name];
}

function drawLane(row) {
  const { lane, top, height } = row;
  box("#f1f3f5", xOf(0), xOf(lane.end), ...band(row));
  for (const [index, bar] of lane.bars.entries()) {
    const left = xOf(bar.start), right = Math.max(xOf(bar.start + bar.length), left + 1.5);
    if (right < GUTTER || left > main.clientWidth) continue;
    const pending = bar.flags & UNFINISHED, [y, h] = band(row, bar);
    box(pending ? PENDING : bar.kind.direction === "send" ? SEND : CALL, left, right, y, h);
    if (!pending) box(WAITING, left, Math.min(xOf(bar.start + bar.waiting), right - 1.5), y, h);
    if (right - left > 8) box("#fff", left - 1, left, y, h);
    const next = lane.bars[index + 1];
    const covered = next?.kind.direction === bar.kind.direction ? xOf(next.start) : right;
    const x = Math.max(left, GUTTER) + 7, room = Math.min(right, covered, main.clientWidth) - x;
    const fitting = h > 12 && labels(bar).find((text) => text.length * 6.2 < room);
    if (fitting) write(fitting, x, y + h / 2, "#14181c");
  }
  drawSteps(row);
  for (const bar of lane.bars) {
    if (bar.flags & MARKED) box(MARK, xOf(bar.start) - 1, xOf(bar.start) + 3, top, height);
  }
}

function drawSteps({ lane, top, height }) {
  const shown = lane.steps.filter(([time]) => time >= from && time <= from + span);
  // Marks that stood closer than this would hide the calls.
  if (shown.length * 12 > plotWidth()) return;
  let free = 0;
  for (const [time, count] of shown) {
    box(STEP, xOf(time) - 1, xOf(time) + 1, top, height);
    if (height < 60 || xOf(time) < free) continue;
    write(`step ${count}`, xOf(time) + 3, top + 6, STEP);
    free = xOf(time) + 70;
  }
}

// A line runs from the start of a send to the end of its receive, when the data is known to be there.
function linkLines(found) {
  const rowOf = new Map(found.filter((row) => row.height > 8).map((row) => [row.lane, row]));
  const middle = (lane, bar) => band(rowOf.get(lane), bar).reduce((y, h) => y + h / 2);
  return links.filter((link) => rowOf.has(link.source) && rowOf.has(link.target)).map((link) => {
    const { send, receive } = link;
    const took = receive.flags & UNFINISHED ? receive.waiting : receive.length;
    return {
      link, start: [xOf(send.start), middle(link.source, send)],
      end: [xOf(receive.start + took), middle(link.target, receive)],
    };
  }).filter(({ start, end }) => end[0] >= GUTTER && start[0] <= main.clientWidth);
}

function drawLinks(found) {
  const lines = linkLines(found);
  pen.save();
  pen.beginPath();
  pen.rect(GUTTER, AXIS, main.clientWidth, main.clientHeight);
  pen.clip();
  pen.strokeStyle = pen.fillStyle = LINK;
  for (const { link, start, end } of lines) {
    if (lines.length > MOST_LINKS_DRAWN && link !== hovered) continue;
    pen.lineWidth = link === hovered ? 2.5 : 0.7;
    pen.beginPath();
    pen.moveTo(...start);
    pen.lineTo(...end);
    pen.stroke();
    pen.fillRect(end[0] - 2, end[1] - 2, 4, 4);
  }
  pen.restore();
}

function drawAxis() {
  const rough = (span * 110) / plotWidth(), power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const digits = Math.min(6, Math.max(0, 6 - Math.floor(Math.log10(step))));
  for (let time = Math.ceil(Math.max(from, 0) / step) * step; time < from + span; time += step) {
    box("#aab1b9", xOf(time), xOf(time) + 1, 6, AXIS - 8);
    write(`${(time / 1e6).toFixed(digits)} s`, xOf(time) + 4, AXIS / 2, "#5c6670");
  }
}

function layOut() {
  const head = AXIS + pinned.length * LANE + (pinned.length ? 10 : 0);
  const room = main.clientHeight - head - 6;
  const height = byId("fit").checked ? Math.min(LANE * (hasMessages ? 3 : 1.5), room / lanes.length)
    : LANE * (hasMessages ? 2 : 1);
  byId("rest").style.height = `${Math.max(0, Math.floor(height * lanes.length - room))}px`;
  const scrolled = lanes
    .map((lane, index) => ({ lane, height, top: head + index * height - main.scrollTop }))
    .filter((row) => row.top + height > head && row.top < main.clientHeight);
  return [head, scrolled, pinned.map((lane, i) => ({ lane, height: LANE, top: AXIS + i * LANE }))];
}

function drawRows(found) {
  let free = -Infinity;
  for (const row of found) {
    drawLane(row);
    const middle = row.top + row.height / 2, { rank, blamed, stages } = row.lane;
    if (row.top < free) continue;
    const named = stages && row.height >= LANE, offset = row.height < 13 ? 6 : named ? -6 : 0;
    if (named) write(stages, 16, middle + 7, "#5c6670");
    write(`rank ${rank}`, 16, middle + offset, blamed ? "#b3261e" : "#1f2429", blamed);
    free = row.top + (row.height < 13 ? 28 : 0);
  }
  // A lane can be thinner than a pixel.
  pen.fillStyle = "#b3261e";
  for (const { lane, top, height } of found) {
    if (lane.blamed) pen.fillRect(4, top, 6, Math.max(height, 3));
  }
}

function draw() {
  const [head, scrolled, fixed] = layOut();
  const [width, height, scale] = [main.clientWidth, main.clientHeight, devicePixelRatio];
  Object.assign(canvas, { width: width * scale, height: height * scale });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  pen.scale(scale, scale);
  pen.textBaseline = "middle";
  // Whole pixels, or thin lanes would fade into each other.
  const snapped = scrolled.map((row) => row.height >= 8 ? row : {
    ...row, top: Math.floor(row.top), height: Math.max(1, Math.ceil(row.height)) });
  drawRows(snapped);
  pen.clearRect(0, 0, width, head);
  drawRows(fixed);
  drawAxis();
  rows = [...fixed, ...scrolled.filter((row) => row.top + row.height > head)];
  drawLinks(rows);
}

const allowedSpan = (wanted) => Math.min(Math.max(wanted, 20), total * 4);

function look(start, end) {
  span = allowedSpan(end - start);
  from = Math.min(Math.max(start, -span / 2), total);
  draw();
}

// A hang can be a million times longer than the calls before it, so it runs off the right edge.
function focus() {
  let start = Infinity, end = 0;
  const marked = lanes.filter((lane) => lane.bars.some((bar) => bar.flags & MARKED));
  for (const { bars } of marked.length ? marked : lanes.filter((lane) => lane.bars.length)) {
    const index = marked.length ? bars.findIndex((bar) => bar.flags & MARKED) : bars.length - 1;
    start = Math.min(start, bars[Math.max(0, index - CALLS_IN_FOCUS)].start);
    end = Math.max(end, bars[index].start);
  }
  if (!(end > start)) return look(-total / 100, total * 1.02);
  look(start - (end - start) / 100, Math.min(end + (end - start) / 3, total + (end - start) / 20));
}

function zoom(factor, x = GUTTER + plotWidth() / 2) {
  const zoomed = allowedSpan(span * factor), start = timeAt(x) - ((timeAt(x) - from) * zoomed) / span;
  look(start, start + zoomed);
}

function barAt(row, x, y) {
  const distance = (bar) => Math.max(xOf(bar.start) - x, x - xOf(bar.start + bar.length), 0);
  const otherHalf = y < row.top + row.height / 2 ? "recv" : "send";
  return row.lane.bars
    .filter((bar) => x >= GUTTER && distance(bar) < 4)
    .filter((bar) => row.height <= 8 || bar.kind.direction !== otherHalf)
    .sort((a, b) => distance(a) - distance(b) || a.length - b.length)[0];
}

const nameOf = (lane) => `rank ${lane.rank}${lane.stages && ", "}${lane.stages}`;

function describe(lane, x, bar) {
  const lines = [`${nameOf(lane)} (${lane.about})`];
  const step = lane.steps.findLast(([time]) => xOf(time) <= x + 2);
  if (step && x >= GUTTER) lines.push(`after optimizer step ${step[1]}`);
  if (!bar) return lines.join("\n");
  const took = bar.flags & UNFINISHED ? "unfinished after" : "took";
  const late = bar.kind.direction ? "its peer" : "the last rank";
  const waited = bar.waiting ? `, of which ${spell(bar.waiting)} before ${late} came` : "";
  const position = bar.position ? `#${bar.position} of` : "in";
  lines.push(`${bar.kind.description}; ${position} group ${bar.kind.group}`);
  lines.push(`${took} ${spell(bar.length)}${waited}`);
  if (bar.link?.send === bar) lines.push(`received by ${nameOf(bar.link.target)}`);
  if (bar.link?.receive === bar) lines.push(`sent by ${nameOf(bar.link.source)}`);
  return [...lines, bar.kind.site].join("\n");
}

canvas.onpointermove = (event) => {
  if (dragged !== null && event.buttons) {
    const start = from + dragged - timeAt(event.clientX);
    return look(start, start + span);
  }
  const y = event.clientY - canvas.getBoundingClientRect().top;
  const row = rows.find(({ top, height }) => y >= top && y < top + height);
  tip.hidden = !row;
  const bar = row && barAt(row, event.clientX, y);
  if (hovered !== (bar?.link ?? null)) {
    hovered = bar?.link ?? null;
    draw();
  }
  if (!row) return;
  tip.textContent = describe(row.lane, event.clientX, bar);
  tip.style.left = "0";
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8))}px`;
  const below = event.clientY + 18 + tip.offsetHeight < innerHeight;
  tip.style.top = `${below ? event.clientY + 18 : event.clientY - 12 - tip.offsetHeight}px`;
};
canvas.onpointerdown = (event) => {
  canvas.setPointerCapture(event.pointerId);
  dragged = timeAt(event.clientX);
  tip.hidden = true;
};
canvas.onpointerup = canvas.onpointerleave = () => { dragged = null; tip.hidden = true; };
canvas.addEventListener("wheel", (event) => {
  if (!event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  zoom(Math.exp(Math.max(-0.5, Math.min(0.5, event.deltaY / 200))), event.clientX);
}, { passive: false });
byId("focus").onclick = focus;
byId("whole").onclick = () => look(-total / 100, total * 1.02);
byId("in").onclick = () => zoom(0.5);
byId("out").onclick = () => zoom(2);
byId("fit").onchange = main.onscroll = draw;

document.title = byId("headline").textContent = data.headline;
byId("sends").hidden = !hasMessages;
byId("steps").hidden = !lanes.some((lane) => lane.steps.length);
byId("report").textContent = data.report;
byId("notes").textContent = data.notes.join(" \u00b7 ");
if (data.marks.length) {
  byId("marks").textContent = `First difference: ${data.marks.join("; ")}`;
  byId("focus").textContent = "First difference";
}
new ResizeObserver(draw).observe(main);
focus();
