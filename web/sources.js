// What the page can show: pictures, videos and the camera. Each has a name, an element to draw, and a size.

/** Phones refuse larger canvases. */
const MAX_SIDE = 4096;
/** A drawing has no pixels of its own, so it gets at least this many along its longer side. */
const DRAWING_SIDE = 1024;

/** An error whose message is meant for the visitor. */
export class Refusal extends Error {}

export function picture(name, element, zoom = 1) {
  return { name, element, zoom, size: () => [element.width, element.height], close() {} };
}

async function video(name, element, close) {
  Object.assign(element, { muted: true, loop: true, playsInline: true });
  await element.play();
  if (!element.videoWidth) throw new Error("it has only sound");
  const size = () => [element.videoWidth, element.videoHeight];
  return { name, element, zoom: 1, isLive: true, size, close };
}

/** The size at which a source is normalized. */
export function workingSize({ size, zoom }) {
  const fitted = Math.min(zoom, MAX_SIDE / Math.max(...size()));
  return size().map((side) => Math.max(1, Math.round(side * fitted)));
}

export function describe(source) {
  const [own, working] = [source.size(), workingSize(source)];
  const change = working[0] > own[0] ? "drawn at" : "scaled down to";
  const [ownText, workingText] = [own, working].map((size) => size.join(" × "));
  return `${source.name}, ${ownText}${ownText === workingText ? "" : `, ${change} ${workingText}`}`;
}

export function drawOn(canvas, source) {
  const [width, height] = workingSize(source);
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const pen = canvas.getContext("2d");
  Object.assign(pen, { globalCompositeOperation: "copy", imageSmoothingQuality: "high" });
  pen.drawImage(source.element, 0, 0, width, height);
}

export function pixelsOf(canvas) {
  return canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
}

function dataUrl(file) {
  return new Promise((resolve, onerror) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror });
    reader.readAsDataURL(file);
  });
}

export async function openPicture(file) {
  // Unlike `createImageBitmap`, an element also reads SVG.
  const [image, isDrawing] = [new Image(), file.type === "image/svg+xml"];
  try {
    // From a blob, a drawing that holds HTML would taint the canvas.
    image.src = isDrawing ? await dataUrl(file) : URL.createObjectURL(file);
    await image.decode();
    // This throws if the picture is empty, or taints a canvas all the same.
    const probe = document.createElement("canvas");
    drawOn(probe, picture("", image, 1 / Math.max(image.width, image.height)));
    pixelsOf(probe);
    const zoom = isDrawing ? DRAWING_SIDE / Math.max(image.width, image.height) : 1;
    return picture(file.name, image, Math.max(1, zoom));
  } catch {
    throw new Refusal(`${file.name} is not a picture that this browser can read.`);
  } finally {
    URL.revokeObjectURL(image.src);
  }
}

export function openFile(file) {
  return openPicture(file).catch(() => {
    const src = URL.createObjectURL(file);
    const element = Object.assign(document.createElement("video"), { src });
    const close = () => {
      element.pause();
      URL.revokeObjectURL(src);
    };
    return video(file.name, element, close).catch(() => {
      close();
      throw new Refusal(`${file.name} is not a picture or a video that this browser can read.`);
    });
  });
}

export async function openCamera() {
  const reasons = {
    NotAllowedError: "The browser was not allowed to use the camera.",
    NotFoundError: "No camera was found.",
  };
  if (!navigator.mediaDevices) throw new Refusal("The camera needs a page from HTTPS or localhost.");
  const srcObject = await navigator.mediaDevices.getUserMedia({ video: true }).catch((error) => {
    throw new Refusal(reasons[error.name] ?? "The camera did not start. Is another app using it?");
  });
  const close = () => srcObject.getTracks().forEach((track) => track.stop());
  const element = Object.assign(document.createElement("video"), { srcObject });
  try {
    return { ...(await video("Camera", element, close)), isCamera: true };
  } catch (error) {
    close();
    throw error;
  }
}
