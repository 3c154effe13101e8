// Two ways to put points on a canvas: WebGL, and plain pixels where that is missing or slow.
//
// `begin(scene)` clears the canvas, and `draw(start, stop)` adds those points and waits for them.
// A scene has `points` (x and y of each), `shades` (a byte each), `scale` and `offset` (from a point
// to pixels), and `styles`: four bytes of colour for each of 256 shades, and then four more for
// each, which start with its diameter in quarters of a pixel and its height above other points.

const VERTEX = `#version 300 es
in vec2 point;
in float shade;
uniform vec4 transform;
uniform sampler2D styles;
flat out vec4 color;
flat out float diameter;
void main() {
  vec4 shape = texelFetch(styles, ivec2(shade, 1), 0);
  color = texelFetch(styles, ivec2(shade, 0), 0);
  gl_PointSize = diameter = max(shape.x * 63.75, 1.0);
  // A depth of 2 is outside the clip volume, which hides the point.
  gl_Position = vec4(point * transform.xy + transform.zw, color.a > 0.0 ? 0.9 - shape.y : 2.0, 1);
}`;

const FRAGMENT = `#version 300 es
precision mediump float;
flat in vec4 color;
flat in float diameter;
out vec4 pixel;
void main() {
  float inside = diameter * (0.5 - length(gl_PointCoord - 0.5)) + 0.5;
  float alpha = color.a * (diameter < 2.5 ? 1.0 : min(inside, 1.0));
  if (alpha < 0.3 * color.a) discard;
  pixel = vec4(color.rgb, 1) * alpha;
}`;

// With no graphics card a browser emulates WebGL, which is far slower than setting the pixels.
const EMULATORS = /swiftshader|llvmpipe|softpipe|basic render/i, MOST_EMULATED = 100_000;

// Return null if WebGL should not draw this many points. The canvas is then of no further use.
function webglPainter(canvas, count) {
  const gl = canvas.getContext("webgl2", { antialias: false, preserveDrawingBuffer: true });
  if (!gl) return null;
  // A page may have only a few contexts.
  const close = () => gl.getExtension("WEBGL_lose_context")?.loseContext();
  const renderer = gl.getExtension("WEBGL_debug_renderer_info")?.UNMASKED_RENDERER_WEBGL;
  if (count > MOST_EMULATED && EMULATORS.test(gl.getParameter(renderer ?? gl.RENDERER))) {
    close();
    return null;
  }
  const program = gl.createProgram();
  for (const [kind, source] of [[gl.VERTEX_SHADER, VERTEX], [gl.FRAGMENT_SHADER, FRAGMENT]]) {
    const shader = gl.createShader(kind);
    gl.shaderSource(shader, source);
    gl.compileShader(shader);
    gl.attachShader(program, shader);
  }
  gl.linkProgram(program);
  if (!gl.getProgramParameter(program, gl.LINK_STATUS)) return null;
  gl.useProgram(program);
  gl.bindTexture(gl.TEXTURE_2D, gl.createTexture());
  gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MIN_FILTER, gl.NEAREST);
  gl.enable(gl.BLEND);
  gl.blendFunc(gl.ONE, gl.ONE_MINUS_SRC_ALPHA);
  gl.enable(gl.DEPTH_TEST);
  gl.depthFunc(gl.LEQUAL);

  function attribute(name, width, type) {
    const buffer = gl.createBuffer(), place = gl.getAttribLocation(program, name);
    let held = null;
    return (values) => {
      if (values === held) return;
      gl.bindBuffer(gl.ARRAY_BUFFER, buffer);
      gl.bufferData(gl.ARRAY_BUFFER, (held = values), gl.STATIC_DRAW);
      gl.enableVertexAttribArray(place);
      gl.vertexAttribPointer(place, width, type, false, 0, 0);
    };
  }
  const setPoints = attribute("point", 2, gl.FLOAT);
  const setShades = attribute("shade", 1, gl.UNSIGNED_BYTE);

  return {
    name: "webgl",
    begin({ points, shades, styles, scale, offset }) {
      const { width, height } = canvas;
      setPoints(points);
      setShades(shades);
      gl.texImage2D(gl.TEXTURE_2D, 0, gl.RGBA, 256, 2, 0, gl.RGBA, gl.UNSIGNED_BYTE, styles);
      gl.uniform4f(
        gl.getUniformLocation(program, "transform"),
        (2 * scale[0]) / width, (-2 * scale[1]) / height,
        (2 * offset[0]) / width - 1, 1 - (2 * offset[1]) / height,
      );
      gl.viewport(0, 0, width, height);
      gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
    },
    draw(start, stop) {
      gl.drawArrays(gl.POINTS, start, stop - start);
      gl.readPixels(0, 0, 1, 1, gl.RGBA, gl.UNSIGNED_BYTE, new Uint8Array(4));
    },
    close,
  };
}

function pixelPainter(canvas) {
  const pen = canvas.getContext("2d");
  let scene, image, heights;
  return {
    name: "pixels",
    begin(next) {
      scene = next;
      image = pen.createImageData(canvas.width, canvas.height);
      heights = new Uint8Array(canvas.width * canvas.height);
    },
    draw(start, stop) {
      const { points, shades, styles, scale, offset } = scene, { width, height, data } = image;
      for (let i = start; i < stop; i++) {
        const style = 4 * shades[i], alpha = styles[style + 3], above = styles[1025 + style];
        if (!alpha) continue;
        const radius = Math.max(styles[1024 + style] / 8, 0.5), reach = Math.max(radius ** 2, 0.5);
        const x = points[2 * i] * scale[0] + offset[0] - 0.5;
        const y = points[2 * i + 1] * scale[1] + offset[1] - 0.5;
        const right = Math.min(x + radius, width - 1), bottom = Math.min(y + radius, height - 1);
        for (let row = Math.max(Math.ceil(y - radius), 0); row <= bottom; row++) {
          for (let column = Math.max(Math.ceil(x - radius), 0); column <= right; column++) {
            const at = row * width + column;
            if (heights[at] > above || (row - y) ** 2 + (column - x) ** 2 > reach) continue;
            heights[at] = above;
            const total = alpha + data[4 * at + 3] * (1 - alpha / 255);
            for (let c = 0; c < 3; c++) {
              data[4 * at + c] += ((styles[style + c] - data[4 * at + c]) * alpha) / total;
            }
            data[4 * at + 3] = total;
          }
        }
      }
      pen.putImageData(image, 0, 0);
    },
    close() {},
  };
}

