import { loadLibrary, openBest, openCpu } from "./engines.js";
import { sampleImage } from "./sample.js";
import * as sources from "./sources.js";

/** A device that is lost more often than this is given up. */
const MOST_LOSSES = 3;

const byId = (id) => document.getElementById(id);

let library, engine, source;
let losses = 0;
/** The picture whose colours are wanted: its name and its canvas. */
let style;
/** Counts what was asked for, so that a slow job can tell that a later one has taken over. */
let [picks, styles, showings] = [0, 0, 0];

function report(state, text) {
  byId("status").dataset.state = state;
  byId("status").textContent = text;
}

function reportError(error) {
  const isPlain = error instanceof sources.Refusal;
  report("error", isPlain ? error.message : `That did not work here (${error.message}).`);
}

/** Normalizes the source, and goes on doing so if it moves. */
async function show() {
  const [showing, { element, isLive }] = [++showings, source];
  for (let isCut = true; showing === showings; isCut = false) {
    sources.drawOn(byId("before"), source);
    await engine.draw(byId("before"), isCut);
    if (showing !== showings) return;
    if (isCut) report("done", sources.describe(source) + (style ? `, in the colours of ${style.name}` : ""));
    if (!isLive) return;
    await new Promise((next) => element.requestVideoFrameCallback(next));
  }
}

async function setSource(opening) {
  const pick = ++picks;
  report("busy", "Opening…");
  const opened = await opening;
  if (pick !== picks) return opened.close();
  source?.close();
  source = opened;
  byId("camera").ariaPressed = Boolean(source.isCamera);
  await show();
}

async function setStyle(file) {
  const pick = ++styles;
  report("busy", "Opening…");
  const canvas = file && document.createElement("canvas");
  if (file) {
    const picture = await sources.openPicture(file);
    if (pick !== styles) return;
    sources.drawOn(canvas, picture);
    if (!sources.pixelsOf(canvas).data.some((byte, index) => index % 4 === 3 && byte > 0)) {
      throw new sources.Refusal(`${file.name} is wholly transparent, so it has no colours.`);
    }
    sources.drawOn(byId("swatch"), { ...picture, zoom: 64 / Math.max(...picture.size()) });
  }
  style = file && { name: file.name, canvas };
  byId("neutral").hidden = !file;
  engine.style(canvas);
  await show();
}

/** A canvas keeps its first kind of context, so each engine gets a new one. */
function newCanvas() {
  byId("after").replaceWith(byId("after").cloneNode());
  return byId("after");
}

async function openEngine() {
  const onLost = () => {
    [losses, showings] = [losses + 1, showings + 1];
    report("busy", "The GPU was lost. Starting again…");
    openEngine().then(show).catch(reportError);
  };
  engine =
    losses > MOST_LOSSES
      ? openCpu(library, newCanvas(), "the GPU was lost again and again")
      : await openBest(library, newCanvas, onLost);
  engine.style(style?.canvas);
  byId("adapter").textContent = engine.name;
  byId("timing").hidden = !engine.speeds;
}

async function time() {
  const [button, speeds] = [byId("time"), byId("speeds")];
  if (button.ariaDisabled === "true") return;
  [button.ariaDisabled, speeds.textContent] = [true, "Timing…"];
  // A video would share the GPU.
  source.element.pause?.();
  const table = await engine.speeds().catch((error) => `The timing failed (${error.message}).`);
  speeds.textContent = `gpunorm, ${engine.name}\n${navigator.userAgent}\n${table}`;
  button.ariaDisabled = false;
  await source.element.play?.();
}

function on(id, type, job) {
  byId(id).addEventListener(type, () => job().catch(reportError));
}

function onPick(id, job) {
  on(id, "change", async () => {
    const [file] = byId(id).files;
    // Otherwise picking the same file again would be no change.
    byId(id).value = "";
    if (file) await job(file);
  });
}

async function start() {
  const sample = sources.picture("Sample", sampleImage());
  sources.drawOn(byId("before"), sample);
  library = await loadLibrary();
  source = sample;
  await openEngine();
  onPick("file", (file) => setSource(sources.openFile(file)));
  onPick("style", setStyle);
  on("camera", "click", () => setSource(source.isCamera ? sample : sources.openCamera()));
  on("neutral", "click", () => (byId("style").focus(), setStyle()));
  on("time", "click", time);
  byId("controls").disabled = false;
  await show();
}

start().catch(reportError);
