// A scatter plot on a canvas. The kernel decides what is drawn; this only reports the mouse.

const WIDTH = 460, HEIGHT = 400, LEFT = 24, BOTTOM = 24, PAD = 10;
// In pixels: how far a drag must go to make a box. A shorter one picks the nearest point.
const DRAG = 5;

function render({ model, el }) {
  const canvas = document.createElement("canvas");
  const ratio = Math.max(window.devicePixelRatio, 2);
  canvas.width = WIDTH * ratio;
  canvas.height = HEIGHT * ratio;
  canvas.style.cssText = `width: ${WIDTH}px; height: ${HEIGHT}px; cursor: crosshair; touch-action: none`;
  canvas.className = "featurestore-scatter";
  canvas.setAttribute("role", "img");
  el.style.color = "var(--jp-content-font-color1, var(--vscode-editor-foreground, inherit))";
  el.append(canvas);
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  let start = null, end = null;

  // The kernel sends coordinates from 0 to 1.
  const pixels = () => model.get("points").map(([x, y]) => [
    LEFT + PAD + x * (WIDTH - LEFT - 2 * PAD),
    PAD + (1 - y) * (HEIGHT - BOTTOM - 2 * PAD),
  ]);

  function circle([x, y], radius) {
    pen.beginPath();
    pen.arc(x, y, radius, 0, 2 * Math.PI);
  }

  function draw() {
    const points = pixels(), colors = model.get("colors"), [across, up] = model.get("axes");
    const ink = getComputedStyle(el).color, marked = model.get("marked");
    canvas.setAttribute("aria-label", `${points.length} rows by ${across} and ${up}`);
    pen.clearRect(0, 0, WIDTH, HEIGHT);
    pen.globalAlpha = 0.75;
    const radius = points.length > 1000 ? 2.2 : 3.5;
    points.forEach((point, i) => {
      pen.fillStyle = colors[i];
      circle(point, radius);
      pen.fill();
    });
    pen.strokeStyle = pen.fillStyle = ink;
    pen.lineWidth = 1;
    pen.globalAlpha = 0.3;
    pen.strokeRect(LEFT + 0.5, 0.5, WIDTH - LEFT - 1, HEIGHT - BOTTOM - 1);
    pen.globalAlpha = 1;
    for (const i of marked.filter((i) => points[i])) {
      circle(points[i], radius + (marked.length > 50 ? 0 : 2));
      pen.stroke();
    }
    if (start && end) pen.strokeRect(...start, end[0] - start[0], end[1] - start[1]);
    const picked = points[model.get("picked")];
    if (picked) {
      pen.lineWidth = 2.5;
      circle(picked, 8);
      pen.stroke();
    }
    pen.font = "12px sans-serif";
    pen.textAlign = "center";
    pen.fillText(across, (LEFT + WIDTH) / 2, HEIGHT - 7);
    pen.save();
    pen.rotate(-Math.PI / 2);
    pen.fillText(up, -(HEIGHT - BOTTOM) / 2, 15);
    pen.restore();
  }

  const at = (event) => [event.offsetX, event.offsetY];
  const apart = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);

  canvas.onpointerdown = (event) => {
    if (event.button !== 0) return;
    start = at(event);
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (!start) return;
    end = at(event);
    draw();
  };
  canvas.onpointerup = (event) => {
    if (!start) return;
    const from = start, to = at(event), points = pixels(), version = model.get("version");
    start = end = null;
    if (apart(from, to) > DRAG) {
      const inside = (point) => point.every((v, axis) => (v - from[axis]) * (v - to[axis]) <= 0);
      model.send({ version, box: [...points.keys()].filter((i) => inside(points[i])) });
    } else {
      const gaps = points.map((point) => apart(point, to));
      const best = gaps.reduce((found, gap, i) => (gap < gaps[found] ? i : found), 0);
      model.send({ version, point: best });
    }
    draw();
  };

  model.on("change", draw);
  // JupyterLab records its theme on the body, and the ink follows the theme.
  const theme = new MutationObserver(() => requestAnimationFrame(draw));
  theme.observe(document.body, { attributes: true });
  const shown = new ResizeObserver(draw);
  shown.observe(canvas);
  return () => {
    theme.disconnect();
    shown.disconnect();
  };
}

export default { render };
