/** Draws hills in a blue haze, so that the page has something to show before a file is picked. */
export function sampleImage() {
  const [width, height] = [640, 400];
  const canvas = new OffscreenCanvas(width, height);
  const pen = canvas.getContext("2d");

  const sky = pen.createLinearGradient(0, 0, 0, height * 0.6);
  sky.addColorStop(0, "#3f7fd0");
  sky.addColorStop(1, "#ffd9a8");
  pen.fillStyle = sky;
  pen.fillRect(0, 0, width, height);
  pen.fillStyle = "#fff3c4";
  pen.arc(width * 0.7, height * 0.3, 42, 0, 2 * Math.PI);
  pen.fill();

  ["#8d86a8", "#5f7f78", "#47703a", "#234018"].forEach((colour, ridge) => {
    pen.beginPath();
    for (let x = 0; x <= width; x += 2) {
      const relief = 24 * Math.sin(x / 70 + 2.1 * ridge) + 8 * Math.sin(x / 23 + ridge);
      pen.lineTo(x, height * (0.5 + 0.125 * ridge) + relief);
    }
    pen.lineTo(width, height);
    pen.lineTo(0, height);
    pen.fillStyle = colour;
    pen.fill();
  });

  pen.fillStyle = "rgb(150 175 205 / 78%)";
  pen.fillRect(0, 0, width, height);
  return canvas;
}
