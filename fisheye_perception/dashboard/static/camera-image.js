// Loads the selected camera's images. `model.frame` describes the one on screen, with its boxes.
import { fetchImage } from "./api.js";
import { getElement } from "./dom.js";

const IMAGE_WAIT_MILLISECONDS = 300;

const cameraImage = getElement("camera-image");
let currentLoad = null;

export const imageSizes = new Map(); // by camera name

function setImageSource(url) {
  URL.revokeObjectURL(cameraImage.src);
  if (url) cameraImage.src = url;
  else cameraImage.removeAttribute("src");
  cameraImage.hidden = !url;
}

// The image is decoded off screen, so that it appears together with its boxes.
async function loadImage(model, renderPage) {
  const load = (currentLoad = { ...model.state.image, camera: model.camera, count: model.state.count });
  const image = new Image();
  const isLoaded = await fetchImage(load.camera, load.frame).then((blob) => {
    image.src = URL.createObjectURL(blob);
    return image.decode();
  }).then(() => true, () => false);
  if (currentLoad !== load || !isLoaded) URL.revokeObjectURL(image.src);
  if (currentLoad !== load) return;
  currentLoad = null;
  setImageSource(isLoaded && image.src);
  model.frame = isLoaded ? load : null;
  if (!isLoaded) return;
  cameraImage.alt = `Image from ${load.camera}`;
  imageSizes.set(load.camera, [image.naturalWidth, image.naturalHeight]);
  renderPage();
}

// Loads one image at a time, so that a slow connection lowers the frame rate but still completes images.
// Returns a promise if it starts a load.
export function renderImage(model, renderPage) {
  const image = model.state?.image;
  if (image?.id === undefined) {
    setImageSource(null);
    currentLoad = model.frame = null;
  } else if (image.id === model.frame?.id) {
    Object.assign(model.frame, image, { count: model.state.count });
  } else if (!currentLoad) {
    return loadImage(model, renderPage);
  }
}

// Lets a new count appear together with its boxes, unless their image is slow to load.
export const waitForImage = (model, renderPage) => Promise.race([
  renderImage(model, renderPage), new Promise((resolve) => setTimeout(resolve, IMAGE_WAIT_MILLISECONDS)),
]);
