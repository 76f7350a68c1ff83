// Plays the scene that page.py encodes. Projection and drawing mirror viewpoint.py and renderer.py.

const NO_TRACK = -1;
const NEAR_PLANE = 0.01; // as a fraction of viewpoint.distance
const MAX_TICK_MS = 250; // a hidden tab gets no ticks, and must resume where it stopped
const DEGREES_PER_PIXEL = 0.3;
const LABEL_HEIGHT = 13; // in CSS pixels
const narrowScreen = matchMedia("(max-width: 600px)");

const getElement = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];

// Data

async function decodeArray(base64, ArrayType) {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < binary.length; i++) bytes[i] = binary.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new ArrayType(await new Response(stream).arrayBuffer());
}

const data = JSON.parse(getElement("data").textContent);
getElement("data").remove();
const { slotCount, jointCount, colors, segments, fps } = data;
const frames = await decodeArray(data.frames, Float64Array);
const ids = await decodeArray(data.ids, Float64Array);
const observed = await decodeArray(data.observed, Uint8Array);
const joints = await decodeArray(data.joints, Int16Array);
const rowStride = slotCount * jointCount * 3;
for (let i = rowStride; i < joints.length; i++) joints[i] += joints[i - rowStride];

// Rows play at a constant rate, so that a long gap in the frame numbers causes no pause.
const frameSteps = frames.slice(1).map((frame, row) => frame - frames[row]).sort();
const rowsPerSecond = fps / (frameSteps[frameSteps.length >> 1] || 1);

/** Returns the people in a row. A missing joint is null. */
function getPeople(row) {
  const people = [];
  for (let index = row * slotCount; index < (row + 1) * slotCount; index++) {
    if (ids[index] === NO_TRACK) continue;
    const start = index * jointCount;
    const pose = Array.from({ length: jointCount }, (_, joint) => {
      const quantized = [...joints.subarray(3 * (start + joint), 3 * (start + joint + 1))];
      return quantized[0] === data.missing ? null : quantized.map((value) => value * data.unit);
    });
    people.push({ id: ids[index], pose, observed: observed.subarray(start, start + jointCount) });
  }
  return people;
}

function getTrackColor(id, tint = 0) {
  const hex = data.trackColors[id % data.trackColors.length];
  const channels = hex.match(/\w\w/g).map((digits) => parseInt(digits, 16));
  return `rgb(${channels.map((value) => Math.round(value + tint * (255 - value)))})`;
}

// Drawing

const scene = getElement("scene");
let viewpoint;
let position = 0; // in rows; fractional during playback
let playing = false;
let followedId = NO_TRACK;

/** Returns a cleared context in CSS pixels, at the device's resolution. */
function prepareContext(canvas) {
  const width = Math.round(canvas.clientWidth * devicePixelRatio);
  const height = Math.round(canvas.clientHeight * devicePixelRatio);
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = canvas.getContext("2d");
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, canvas.clientWidth, canvas.clientHeight);
  return context;
}

/** Returns the viewpoint's axes, and its focal length in CSS pixels. */
function getViewCamera() {
  const { azimuth, elevation, zoom, window_size: [width, height] } = viewpoint;
  const [pan, tilt] = [azimuth, elevation].map((degrees) => (degrees * Math.PI) / 180);
  const [cos, sin] = [Math.cos(pan), Math.sin(pan)];
  const up = [-cos * Math.sin(tilt), -sin * Math.sin(tilt), Math.cos(tilt)];
  const back = [cos * Math.cos(tilt), sin * Math.cos(tilt), Math.sin(tilt)];
  const focal = zoom * Math.min(scene.clientWidth / width, scene.clientHeight / height);
  return { right: [-sin, cos, 0], up, back, focal };
}

/** Returns a function from a point to its canvas { x, y, depth }, or null before the near plane. */
function makeProjection({ right, up, back, focal }) {
  const { target, distance, zoom, window_center: center } = viewpoint;
  const cx = scene.clientWidth / 2 - (focal * center[0]) / Math.max(zoom, 1) ** 2;
  const cy = scene.clientHeight / 2 + (focal * center[1]) / Math.max(zoom, 1) ** 2;
  return (point) => {
    if (!point) return null;
    const offset = point.map((value, axis) => value - target[axis]);
    const depth = distance - dot(offset, back);
    if (depth < NEAR_PLANE * distance) return null;
    const scale = focal / depth;
    return { x: cx + scale * dot(offset, right), y: cy - scale * dot(offset, up), depth };
  };
}

function drawScene(people) {
  const context = Object.assign(prepareContext(scene), { lineCap: "round", textAlign: "center" });
  const camera = getViewCamera();
  const project = makeProjection(camera);

  function tracePath(points) {
    context.beginPath();
    if (points.every(Boolean)) for (const { x, y } of points) context.lineTo(x, y);
  }
  function drawLine([from, to], color, width) {
    tracePath([from, to && { x: to.x + 0.01, y: to.y }]); // a zero-length line must draw a dot
    Object.assign(context, { strokeStyle: color, lineWidth: width }).stroke();
  }
  function drawLabel(text, points, color, weight) {
    const [top] = points.map(project).filter(Boolean).sort((a, b) => a.y - b.y);
    // A label is drawn whole if its anchor is on the canvas, and otherwise not at all.
    if (!top || top.x < 0 || top.x > scene.clientWidth) return;
    if (top.y < 0 || top.y > scene.clientHeight) return;
    const font = `${weight} ${LABEL_HEIGHT}px system-ui, sans-serif`;
    const margin = Object.assign(context, { fillStyle: color, font }).measureText(text).width / 2 + 2;
    const x = clamp(top.x, margin, scene.clientWidth - margin);
    context.fillText(text, x, Math.max(top.y - 5, LABEL_HEIGHT));
  }
  function drawPoses(transform, getColor) {
    const lines = people.flatMap(({ id, pose, observed }) => {
      const points = pose.map((point) => project(point && transform(point)));
      return segments.ends.flatMap(([a, b], index) => {
        if (!points[a] || !points[b]) return [];
        const tint = observed[a] && observed[b] ? segments.tints[index] : data.inferredTint;
        const depth = (points[a].depth + points[b].depth) / 2;
        const width = Math.max((camera.focal * segments.widths[index]) / depth, 1);
        return { ends: [points[a], points[b]], depth, width, color: getColor(id, tint) };
      });
    });
    lines.sort((a, b) => b.depth - a.depth);
    for (const { ends, color, width } of lines) drawLine(ends, color, width);
  }

  data.tiles.forEach((corners, index) => {
    tracePath(corners.map(project));
    Object.assign(context, { fillStyle: index ? colors.tile : colors.floor }).fill();
  });
  for (const ends of data.poles) drawLine(ends.map(project), colors.pole, 1);
  for (const ends of data.frustumEdges) drawLine(ends.map(project), colors.camera, 1.2);
  data.cameraNames.forEach((name, i) => drawLabel(name, data.frustums[i], colors.camera, "normal"));
  drawPoses(([x, y]) => [x, y, 0], () => colors.shadow);
  drawPoses((point) => point, getTrackColor);
  for (const { id, pose } of people) {
    const anchors = pose.filter(Boolean).map(([x, y, z]) => [x, y, z + data.labelOffset]);
    drawLabel(id, anchors, getTrackColor(id), "bold");
  }
}

/** Draws a band per slot, in the color of the track that occupies it at each time. */
function drawTimeline() {
  const canvas = getElement("tracks");
  const context = prepareContext(canvas);
  const height = Math.min(canvas.clientHeight / slotCount, 6);
  for (let x = 0; x < canvas.clientWidth; x++) {
    const row = Math.round((x / canvas.clientWidth) * (frames.length - 1));
    ids.subarray(row * slotCount, (row + 1) * slotCount).forEach((id, slot) => {
      if (id === NO_TRACK) return;
      context.fillStyle = getTrackColor(id);
      context.fillRect(x, canvas.clientHeight - (slotCount - slot) * height, 1, 0.75 * height);
    });
  }
}

function formatTime(frame) {
  const tenths = Math.round((10 * (frame - frames[0])) / fps);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

/** Aims at the mean of the points horizontally, and midway between their extremes vertically. */
function centerView(points) {
  const getMean = (axis) => points.reduce((sum, point) => sum + point[axis], 0) / points.length;
  const heights = points.map((point) => point[2]);
  viewpoint.target = [getMean(0), getMean(1), (Math.min(...heights) + Math.max(...heights)) / 2];
  viewpoint.window_center = [0, 0];
}

function drawFrame() {
  const row = Math.floor(position);
  const people = getPeople(row);
  const points = people.find(({ id }) => id === followedId)?.pose.filter(Boolean) ?? [];
  if (points.length) centerView(points);
  const isAbsent = followedId !== NO_TRACK && !points.length;
  const notice = isAbsent ? `Track ${followedId} is absent in this frame` : "";
  // Only on a change: a screen reader announces every assignment.
  if (getElement("notice").textContent !== notice) getElement("notice").textContent = notice;
  drawScene(people);
  getElement("seek").value = row;
  getElement("play").textContent = playing ? "Pause" : "Play";
  const time = `${formatTime(frames[row])} of ${formatTime(frames.at(-1))}`;
  getElement("counter").textContent = `frame ${frames[row]} · ${time} · tiles ${data.tileSize} m`;
}

// Playback

let redrawPending = false;
let lastTickTime = null;

function requestRedraw() {
  if (!redrawPending) requestAnimationFrame(handleTick);
  redrawPending = true;
}

function handleTick(now) {
  redrawPending = false;
  if (playing) {
    const seconds = Math.min(now - (lastTickTime ?? now), MAX_TICK_MS) / 1000;
    position = (position + seconds * rowsPerSecond * getElement("speed").value) % frames.length;
    requestRedraw();
  }
  lastTickTime = playing ? now : null;
  drawFrame();
}

function seekToRow(row) {
  playing = false;
  position = clamp(row, 0, frames.length - 1);
  drawFrame();
}

function togglePlayback() {
  playing = !playing;
  drawFrame();
  requestRedraw();
}

// Viewpoint

function resetViewpoint() {
  const initial = narrowScreen.matches ? data.narrowViewpoint : data.viewpoint;
  viewpoint = { ...structuredClone(initial), zoom: 1 };
  followTrack(NO_TRACK);
}

function followTrack(id) {
  followedId = getElement("follow").value = id;
  requestRedraw();
}

function zoomView(factor) {
  viewpoint.zoom = clamp(viewpoint.zoom * factor, 0.2, 100);
  requestRedraw();
}

function orbitView(dx, dy) {
  viewpoint.azimuth -= DEGREES_PER_PIXEL * dx;
  viewpoint.elevation = clamp(viewpoint.elevation + DEGREES_PER_PIXEL * dy, 0, 90);
  requestRedraw();
}

function panView(dx, dy) {
  const { right, up, focal } = getViewCamera();
  const scale = viewpoint.distance / focal;
  for (const axis of [0, 1, 2]) viewpoint.target[axis] += scale * (dy * up[axis] - dx * right[axis]);
  followTrack(NO_TRACK);
}

// Controls

const pointers = new Map(); // the latest event of each pressed pointer
scene.onpointerdown = (event) => {
  scene.setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, event);
};
scene.onpointerup = scene.onpointercancel = (event) => pointers.delete(event.pointerId);
scene.onpointermove = (event) => {
  const previous = pointers.get(event.pointerId);
  if (!previous) return;
  pointers.set(event.pointerId, event);
  const [dx, dy] = [event.x - previous.x, event.y - previous.y];
  const other = [...pointers.values()].find((pointer) => pointer !== event);
  if (other) {
    const getPinchDistance = ({ x, y }) => Math.hypot(x - other.x, y - other.y) + 1;
    zoomView(getPinchDistance(event) / getPinchDistance(previous));
    if (followedId === NO_TRACK) panView(dx / 2, dy / 2);
  } else if (event.shiftKey || event.buttons > 1) panView(dx, dy);
  else orbitView(dx, dy);
};
scene.oncontextmenu = (event) => event.preventDefault();
scene.onwheel = (event) => {
  event.preventDefault();
  zoomView(Math.exp(-event.deltaY * (event.deltaMode ? 0.03 : 0.0015)));
};

onkeydown = (event) => {
  const step = event.shiftKey ? Math.ceil(10 * rowsPerSecond) : 1;
  const action = {
    " ": togglePlayback,
    ArrowLeft: () => seekToRow(Math.floor(position) - step),
    ArrowRight: () => seekToRow(Math.floor(position) + step),
    Home: () => seekToRow(0),
    End: () => seekToRow(Infinity),
    "+": () => zoomView(1.25),
    "-": () => zoomView(0.8),
  }[event.key];
  // A focused button takes Space. A menu keeps ↑, ↓ and Enter, which are enough to operate it.
  const isHandledByTarget = event.key === " " && event.target.matches("button");
  if (!action || isHandledByTarget || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
};

// A button that a pointer pressed gives up the focus, so that Space still plays.
for (const button of document.querySelectorAll("button")) {
  button.addEventListener("click", (event) => event.detail && button.blur());
}
getElement("seek").max = frames.length - 1;
getElement("seek").oninput = (event) => seekToRow(Number(event.target.value));
getElement("play").onclick = togglePlayback;
getElement("reset").onclick = resetViewpoint;
getElement("top").onclick = () => {
  viewpoint.azimuth = 90 * Math.round(viewpoint.azimuth / 90);
  viewpoint.window_center = [0, 0];
  orbitView(0, Infinity);
  const { right, up } = getViewCamera();
  const [floorCorners] = data.tiles;
  const getExtent = (axis) => Math.max(...floorCorners.map((corner) => Math.abs(dot(corner, axis))));
  viewpoint.window_size = [right, up].map((axis) => (2.2 * getExtent(axis)) / viewpoint.distance);
};
getElement("follow").onchange = (event) => {
  const id = Number(event.target.value);
  if (id === NO_TRACK) resetViewpoint();
  else followTrack(id);
};
for (const id of [...new Set(ids)].filter((id) => id !== NO_TRACK).sort((a, b) => a - b)) {
  getElement("follow").add(new Option(`Follow track ${id}`, id));
}

document.title = getElement("title").textContent = data.title;
resetViewpoint();
playing = frames.length > 1 && !matchMedia("(prefers-reduced-motion: reduce)").matches;
new ResizeObserver(() => {
  drawTimeline();
  drawFrame();
}).observe(scene);
