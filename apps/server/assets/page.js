// Names come from files and answers from models, so all text goes in by textContent.

const find = (selector) => document.querySelector(selector);
const shownElements = 200;

let models = []; // From the repository's index
let current; // The chosen model's path and metadata
let turn = 0; // Only the last action may show its results

function element(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

async function call(path, options = {}) {
  const token = find("#token").value.trim();
  const headers = { ...options.headers, ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) find("#login").hidden = false;
  const body = JSON.parse(await response.text(), (key, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && context ? context.source : value,
  );
  if (!response.ok) throw new Error(body.error);
  return body;
}

// Makes an event's handler, which shows what `action` returns or throws.
function acting(action) {
  return async (event) => {
    event?.preventDefault();
    const mine = ++turn;
    find("#error").textContent = "";
    find("#results").replaceChildren("Working…");
    const [nodes, error] = await action(event).then(
      (made) => [made ?? [], ""],
      (failure) => [[], failure.message],
    );
    if (mine !== turn) return;
    find("#results").replaceChildren(...nodes);
    find("#error").textContent = error;
  };
}

// How an image fits a model's only input, if it does: [N,]C,H,W or [N,]H,W,C.
function imageLayout({ inputs }) {
  if (inputs.length !== 1 || !["FP32", "UINT8"].includes(inputs[0].datatype)) return null;
  const { shape } = inputs[0];
  if (shape.length !== 3 && !(shape.length === 4 && Math.abs(shape[0]) === 1)) return null;
  const [a, b, c] = shape.slice(-3);
  if ([1, 3, 4].includes(a)) return { planar: true, channels: a, height: b, width: c };
  if ([1, 3, 4].includes(c)) return { planar: false, channels: c, height: a, width: b };
  return null;
}

function exampleOf({ name, datatype, shape }) {
  shape = shape.map(Math.abs);
  const count = shape.reduce((product, size) => product * size, 1);
  const data = Array(count <= 4096 ? count : 0).fill({ BOOL: false, BYTES: "" }[datatype] ?? 0);
  return `  ${JSON.stringify({ name, datatype, shape, data })}`;
}

async function chooseModel() {
  const chosen = find("#models").selectedIndex;
  const { name, version } = models[chosen];
  const path = `v2/models/${encodeURIComponent(name)}/versions/${version}`;
  const metadata = await call(path);
  if (find("#models").selectedIndex !== chosen) return;
  current = { path, ...metadata };
  const rowsOf = (role, ports) =>
    ports.map((port) => {
      const row = element("tr", "");
      const cells = [role, port.name, port.datatype, JSON.stringify(port.shape)];
      row.append(...cells.map((text) => element("td", text)));
      return row;
    });
  find("#ports").replaceChildren(
    ...rowsOf("input", current.inputs),
    ...rowsOf("output", current.outputs),
  );
  find("#image").hidden = !imageLayout(current);
  find("#normalisation").hidden = current.inputs[0]?.datatype !== "FP32";
  find("canvas").hidden = true;
  find("#request").value = `{"inputs": [\n${current.inputs.map(exampleOf).join(",\n")}\n]}`;
}

async function listModels() {
  models = await call("v2/repository/index", { method: "POST" });
  find("#models").replaceChildren(
    ...models.map(({ name, version }) => element("option", `${name}, version ${version}`)),
  );
  await chooseModel();
  find("#login").hidden = true;
  find("main").hidden = false;
}

function describe({ name, datatype, shape, data }) {
  const nodes = [element("h2", `${name}: ${datatype} ${JSON.stringify(shape)}`)];
  if (datatype.includes("F") && data.length > 1 && data.length === shape.at(-1)) {
    const best = [...data.keys()].sort((a, b) => data[b] - data[a]).slice(0, 5);
    nodes.push(element("p", `Highest: ${best.map((i) => `${i} (${data[i]})`).join(", ")}`));
  }
  const rest = data.length > shownElements ? ` and ${data.length - shownElements} more` : "";
  return [...nodes, element("pre", JSON.stringify(data.slice(0, shownElements)) + rest)];
}

async function infer(body, headers) {
  const answer = await call(`${current.path}/infer`, { method: "POST", body, headers });
  return answer.outputs.flatMap(describe);
}

function numbersIn(selector, channels) {
  const numbers = find(selector).value.trim().split(/[\s,]+/).map(Number);
  if (![1, channels].includes(numbers.length) || !numbers.every(Number.isFinite))
    throw new Error(`The ${selector.slice(1)} is one number, or one for each channel.`);
  return numbers.length === 1 ? Array(channels).fill(numbers[0]) : numbers;
}

async function runImage(file) {
  const layout = imageLayout(current);
  if (!layout) throw new Error("This model does not take an image.");
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error("That is not an image that this browser can read.");
  });
  const { planar, channels } = layout;
  const width = layout.width > 0 ? layout.width : bitmap.width;
  const height = layout.height > 0 ? layout.height : bitmap.height;
  const context = Object.assign(find("canvas"), { width, height, hidden: false }).getContext("2d");
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  const rgba = context.getImageData(0, 0, width, height).data;

  const { name, datatype, shape } = current.inputs[0];
  const pixels = width * height;
  const data = new (datatype === "FP32" ? Float32Array : Uint8ClampedArray)(pixels * channels);
  const [mean, deviation] = ["#mean", "#deviation"].map((id) => numbersIn(id, channels));
  for (let pixel = 0; pixel < pixels; ++pixel) {
    const [red, green, blue] = rgba.subarray(4 * pixel, 4 * pixel + 3);
    for (let c = 0; c < channels; ++c) {
      const value = channels > 1 ? rgba[4 * pixel + c] : 0.299 * red + 0.587 * green + 0.114 * blue;
      data[planar ? c * pixels + pixel : pixel * channels + c] =
        datatype === "FP32" ? (value / 255 - mean[c]) / deviation[c] : value;
    }
  }
  const sizes = planar ? [1, channels, height, width] : [1, height, width, channels];
  const parameters = { binary_data_size: data.byteLength };
  const input = { name, datatype, shape: sizes.slice(-shape.length), parameters };
  const json = new Blob([JSON.stringify({ inputs: [input] })]);
  return infer(new Blob([json, data]), { "Inference-Header-Content-Length": json.size });
}

find("#login").onsubmit = acting(listModels);
find("#models").onchange = acting(chooseModel);
find("#typed").onsubmit = acting(() => infer(find("#request").value));
find("#file").onchange = acting(({ target }) => {
  const [file] = target.files;
  target.value = ""; // So that the same file can be chosen again
  return runImage(file);
});
// Anywhere on the page, since a drop that missed would replace the page with the image.
const hasFiles = (event) => event.dataTransfer.types.includes("Files");
const dropImage = acting((event) => runImage(event.dataTransfer.files[0]));
document.ondragover = (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  find("#drop").classList.add("over");
};
document.ondragleave = () => find("#drop").classList.remove("over");
document.ondrop = (event) => {
  find("#drop").classList.remove("over");
  if (hasFiles(event)) dropImage(event);
};
acting(listModels)();
