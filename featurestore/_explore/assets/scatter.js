// The map. The kernel decides what is drawn and selected; this pans, zooms and reports the pointer.
// It follows painters.js in one module.

// In pixels: the margin around the points, how far a press may move and still be a click, and how
// near the pointer a point must be to show its card.
const PAD = 14, DRAG = 5, HOVER = 8;
// In milliseconds: what one frame may spend on points, and how long the pointer rests for a card.
const FRAME = 30, REST = 120;
// In milliseconds: how long the kernel may take to answer before the widget says that it is waiting.
const PATIENCE = 1200;

const MARKUP = `
<div class="featurestore-tools">
  <span role="group" aria-label="What a drag does">
    <button data-tool="pan" aria-pressed="true">Pan</button>
    <button data-tool="lasso" title="Or hold Shift and drag">Lasso</button>
    <button data-tool="box">Box</button>
  </span>
  <span>
    <button data-zoom="2" aria-label="Zoom in">+</button>
    <button data-zoom="0.5" aria-label="Zoom out">−</button>
    <button data-zoom="0">Fit</button>
  </span>
  <span class="featurestore-status" role="status"></span>
  <span class="featurestore-waiting" role="status">Waiting for the kernel, which is busy or has stopped</span>
</div>
<div class="featurestore-up"></div>
<div class="featurestore-scatter" role="img">
  <canvas></canvas>
  <svg><path class="shade"/><path class="line"/><path class="halo"/><path class="listed"/><path class="picked"/></svg>
  <div class="featurestore-card" hidden></div>
</div>
<div class="featurestore-across"></div>`;

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const apart = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
const polygon = (corners) => (corners.length ? `M${corners.join("L")}Z` : "");
const ring = ([x, y], r) => `M${x - r},${y}a${r},${r} 0 1 0 ${2 * r},0a${r},${r} 0 1 0 ${-2 * r},0`;

// Return the painters' table of styles. Points grow and turn solid as fewer share the canvas.
function styleTable(styles, pointsPerPixel, ratio) {
  const table = new Uint8Array(2048);
  const diameter = clamp(0.8 / pointsPerPixel ** 0.42, 1, 8);
  const opacity = clamp(0.5 / pointsPerPixel ** 0.15, 0.3, 0.85);
  styles.forEach(([color, height, growth], shade) => {
    const rgb = [1, 3, 5].map((at) => parseInt(color.slice(at, at + 2), 16));
    const size = diameter + growth * Math.max(5.5 - diameter, 2);
    table.set([...rgb, 255 * (opacity + (1 - opacity) * height)], 4 * shade);
    table.set([Math.min(4 * ratio * size, 255), 255 * height], 1024 + 4 * shade);
  });
  return table;
}

// Return the visible point under a pixel, the topmost of several, or else the nearest; and how far.
function pointAt({ points, shades, styles, scale, offset, count }, [x, y]) {
  let best = -1, least = Infinity;
  for (let i = 0; i < count; i++) {
    const style = 4 * shades[i];
    if (!styles[style + 3]) continue;
    const dx = points[2 * i] * scale[0] + offset[0] - x;
    const dy = points[2 * i + 1] * scale[1] + offset[1] - y;
    const gap = Math.sqrt(dx * dx + dy * dy);
    const cost = gap <= styles[1024 + style] / 8 ? gap - 100 * styles[1025 + style] : gap;
    if (cost < least) [best, least] = [i, cost];
  }
  return [best, least];
}

// Return a layer from the kernel, with its bytes as a typed array. They may not be aligned.
function decoded(name, layer, view) {
  const bytes = new Uint8Array(view.buffer, view.byteOffset, view.byteLength).slice();
  return { ...layer, data: name === "points" ? new Float32Array(bytes.buffer) : bytes };
}

// Ask the kernel for an answer whenever the widget is used. It takes messages in order, so the answer
// also shows that it has dealt with the click before. Return a function that ends this.
function watchKernel(model, el) {
  const types = ["pointerover", "pointerup", "click", "change"];
  const whole = () => el.closest(".featurestore-explorer");
  let asked = null, askedAt = -Infinity, timer = 0;
  function ask({ type, target, timeStamp }) {
    if (!whole()?.contains(target) || (type === "pointerover" && timeStamp - askedAt < 3000)) return;
    askedAt = timeStamp;
    timer ||= setTimeout(() => whole()?.toggleAttribute("data-waiting", true), PATIENCE);
    setTimeout(() => model.send({ ping: (asked = Math.random()) }), 20);
  }
  model.on("msg:custom", ({ ping }) => {
    if (ping !== asked) return;
    clearTimeout(timer);
    timer = 0;
    whole()?.removeAttribute("data-waiting");
  });
  for (const type of types) document.addEventListener(type, ask, true);
  return () => types.forEach((type) => document.removeEventListener(type, ask, true));
}

function render({ model, el }) {
  const root = el.appendChild(document.createElement("div"));
  root.className = "featurestore-map tex2jax_ignore mathjax_ignore";
  root.innerHTML = MARKUP;
  const find = (name) => root.querySelector(name);
  const area = find(".featurestore-scatter"), card = find(".featurestore-card");
  const status = find(".featurestore-status");

  // The layers of the saved state are shown until the kernel has sent them whole.
  let saved = {}, whole = {}, layers = null;
  // The camera's centre is in shares of the points' bounds.
  let camera = { centre: [0.5, 0.5], zoom: 1 }, fitted = null, tool = "pan", drag = null;
  let canvas = find("canvas"), scene = null;
  let painter = webglPainter(canvas, model.get("saved").points?.count ?? 0);
  let frame = 0, pointsPerFrame = 100_000, resting = 0, hovered = null, scrolledAt = -Infinity;

  function withoutWebgl() {
    const plain = document.createElement("canvas");
    canvas.replaceWith(plain);
    painter = pixelPainter((canvas = plain));
    redraw();
  }

  function update() {
    const agree = ({ points, colors }) => points && colors && points.version === colors.version;
    layers = [whole, saved].find((set) => agree(set) && set.points.version >= saved.points.version);
    layers &&= { ...layers };
    if (layers && layers.points.fitted !== fitted) camera = { centre: [0.5, 0.5], zoom: 1 };
    fitted = layers?.points.fitted ?? fitted;
    const [across, up] = layers?.points.axes ?? ["", ""];
    find(".featurestore-across").textContent = across;
    find(".featurestore-up").textContent = up;
    area.setAttribute("aria-label", `${layers?.points.count ?? 0} rows by ${across} and ${up}`);
    redraw();
  }

  function readSaved() {
    const entries = Object.entries(model.get("saved"));
    saved = Object.fromEntries(entries.map(([name, l]) => [name, decoded(name, l, l.data)]));
    update();
  }

  // The pixels that the points' bounds span along an axis. The vertical one runs upwards.
  const extent = (axis) =>
    camera.zoom * (axis ? 2 * PAD - area.clientHeight : area.clientWidth - 2 * PAD);
  const middle = (axis) => (axis ? area.clientHeight : area.clientWidth) / 2;

  function toPixels(point) {
    return layers.points.bounds.map(([low, high], axis) => {
      const share = (point[axis] - (low + high) / 2) / (high - low || 1) + 0.5;
      return middle(axis) + (share - camera.centre[axis]) * extent(axis);
    });
  }

  function toPoint(pixel) {
    return layers.points.bounds.map(([low, high], axis) => {
      const share = (pixel[axis] - middle(axis)) / extent(axis) + camera.centre[axis];
      return (share - 0.5) * (high - low || 1) + (low + high) / 2;
    });
  }

  function zoom(factor, pixel = [middle(0), middle(1)]) {
    const shift = (axis) => (pixel[axis] - middle(axis)) / extent(axis);
    const fixed = camera.centre.map((share, axis) => share + shift(axis));
    camera.zoom = clamp(camera.zoom * factor, 0.5, 1e6);
    camera.centre = fixed.map((share, axis) => share - shift(axis));
    redraw();
  }

  function redraw() {
    cancelAnimationFrame(frame);
    hideCard();
    delete area.dataset.drawn;
    frame = requestAnimationFrame(begin);
  }

  function begin() {
    const { clientWidth: width, clientHeight: height } = area, ratio = window.devicePixelRatio;
    canvas.style.visibility = layers ? "" : "hidden";
    scene = null;
    drawMarks();
    if (!layers || !width || !height) return;
    const size = [Math.round(width * ratio), Math.round(height * ratio)];
    if (canvas.width !== size[0] || canvas.height !== size[1]) [canvas.width, canvas.height] = size;
    const { points, colors } = layers, count = colors.data.length;
    const crowding = (colors.shown * count) / points.count / (width * height * camera.zoom ** 1.5);
    const origin = toPixels([0, 0]), unit = toPixels([1, 1]);
    scene = {
      count,
      points: points.data,
      shades: colors.data,
      styles: styleTable(colors.styles, crowding, ratio),
      scale: unit.map((pixel, axis) => (pixel - origin[axis]) * ratio),
      offset: origin.map((pixel) => pixel * ratio),
    };
    status.textContent = count < points.count
      ? `${count.toLocaleString("en")} points until the kernel sends the rest`
      : "";
    painter.begin(scene);
    drawFrom(0);
  }

  // Points come in random order, so on a slow machine a moving map is a fair sample, which fills in.
  function drawFrom(start) {
    const began = performance.now();
    const stop = Math.min(start + clamp(2 * start, pointsPerFrame, 8 * pointsPerFrame), scene.count);
    painter.draw(start, stop);
    const rate = (stop - start) / Math.max(performance.now() - began, 1);
    if (stop - start >= 20_000) pointsPerFrame = Math.max(Math.round(rate * FRAME), 20_000);
    if (stop < scene.count) frame = requestAnimationFrame(() => drawFrom(stop));
    else Object.assign(area.dataset, { drawn: stop, painter: painter.name });
  }

  function drawMarks() {
    const { listed = [], picked = [], outline = [] } = layers ? model.get("marks") : {};
    const rings = (points, radius) => points.map((point) => ring(toPixels(point), radius)).join("");
    const line = polygon(drag?.corners ?? outline.map(toPixels));
    const paths = {
      line,
      shade: line && `M0,0H${area.clientWidth}V${area.clientHeight}H0Z${line}`,
      halo: rings(listed, 5.5) + rings(picked, 10),
      listed: rings(listed, 5.5),
      picked: rings(picked, 10),
    };
    for (const [name, path] of Object.entries(paths)) find(`.${name}`).setAttribute("d", path);
  }

  function hideCard() {
    clearTimeout(resting);
    [card.hidden, hovered] = [true, null];
  }

  function showCard(html) {
    const [x, y] = hovered.pixel;
    card.innerHTML = html;
    card.hidden = false;
    const left = x + 16 + card.offsetWidth > area.clientWidth ? x - 16 - card.offsetWidth : x + 16;
    card.style.left = `${Math.max(left, 0)}px`;
    card.style.top = `${Math.max(Math.min(y + 12, area.clientHeight - card.offsetHeight), 0)}px`;
  }

  function pixelOf(event) {
    const { left, top } = area.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }
  const under = (pixel) => pointAt(scene, pixel.map((value) => value * window.devicePixelRatio));
  const send = (content) => model.send({ version: layers.points.version, ...content });

  area.onpointerdown = (event) => {
    if (event.button !== 0 || !scene) return;
    const start = pixelOf(event);
    drag = { start, last: start, tool: event.shiftKey ? "lasso" : tool, moved: false };
    area.setPointerCapture(event.pointerId);
    hideCard();
  };
  area.onpointermove = (event) => {
    const pixel = pixelOf(event);
    if (!drag) {
      hideCard();
      resting = setTimeout(() => {
        const [point, gap] = scene ? under(pixel) : [-1, Infinity];
        if (gap > HOVER * window.devicePixelRatio) return;
        hovered = { point, pixel };
        send({ hover: point });
      }, REST);
      return;
    }
    const { start, last } = drag;
    if (apart(pixel, last) <= (drag.moved && drag.tool !== "lasso" ? 0 : DRAG)) return;
    Object.assign(drag, { last: pixel, moved: true });
    if (drag.tool === "pan") {
      camera.centre = camera.centre.map((c, axis) => c - (pixel[axis] - last[axis]) / extent(axis));
      return redraw();
    }
    if (drag.tool === "lasso") (drag.corners ??= [start]).push(pixel);
    else drag.corners = [start, [pixel[0], start[1]], pixel, [start[0], pixel[1]]];
    drawMarks();
  };
  area.onpointerup = (event) => {
    const done = drag;
    drag = null;
    if (!done || !scene) return;
    if (done.corners) return send({ tool: done.tool, corners: done.corners.map(toPoint) });
    const [point] = done.moved ? [-1] : under(pixelOf(event));
    if (point >= 0) send({ point });
  };
  area.onpointercancel = () => {
    drag = null;
    drawMarks();
  };
  area.onpointerleave = hideCard;
  // JupyterLab takes a press with Shift to select cells.
  area.onmousedown = (event) => {
    event.preventDefault();
    if (event.shiftKey) event.stopPropagation();
  };

  // The wheel zooms, unless the notebook is being scrolled and the map has just come under it.
  function onWheel(event) {
    if (!area.contains(event.target) || event.timeStamp - scrolledAt < 400) {
      scrolledAt = event.timeStamp;
    }
  }
  window.addEventListener("wheel", onWheel, { capture: true, passive: true });
  area.addEventListener("wheel", (event) => {
    if (event.timeStamp === scrolledAt) return;
    event.preventDefault();
    // A pinch comes as small turns of the wheel with Ctrl held.
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1) * (event.ctrlKey ? 4 : 1);
    zoom(2 ** (-clamp(pixels, -300, 300) / 300), pixelOf(event));
  }, { passive: false });

  find(".featurestore-tools").onclick = ({ target: { dataset } }) => {
    if (dataset.zoom === "0") camera = { centre: [0.5, 0.5], zoom: 1 };
    if (dataset.zoom) zoom(Number(dataset.zoom) || 1);
    area.dataset.tool = tool = dataset.tool ?? tool;
    for (const button of root.querySelectorAll("button[data-tool]")) {
      button.setAttribute("aria-pressed", button.dataset.tool === tool);
    }
  };

  model.on("change:saved", readSaved);
  model.on("change:marks", drawMarks);
  model.on("msg:custom", (content, buffers) => {
    if (content.layer) {
      whole[content.layer] = decoded(content.layer, content, buffers[0]);
      update();
    } else if (hovered && content.hover === hovered.point) showCard(content.card);
  });
  // A browser takes contexts away when a page has too many, or when its driver restarts.
  if (painter) canvas.addEventListener("webglcontextlost", withoutWebgl);
  else withoutWebgl();
  const resized = new ResizeObserver(redraw);
  resized.observe(area);
  readSaved();
  model.send({ attach: true });
  const stopWatching = watchKernel(model, el);
  return () => {
    stopWatching();
    cancelAnimationFrame(frame);
    hideCard();
    resized.disconnect();
    window.removeEventListener("wheel", onWheel, { capture: true });
    canvas.removeEventListener("webglcontextlost", withoutWebgl);
    painter.close();
  };
}

export default { render };
