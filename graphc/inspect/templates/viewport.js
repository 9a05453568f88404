// Panning and zooming over a drawing.
const READABLE = 0.75, BAR = 38;  // a scale, and the pixels under a pane's heading and buttons

class Viewport {
  constructor(section, onClick, onMove) {
    this.onMove = onMove;
    const svg = this.svg = section.querySelector("svg");
    this.world = draw(svg, "g");
    this.size = [0, 0];  // of the drawing
    let press = null;
    svg.onpointerdown = ({ clientX, clientY, target, pointerId }) => {
      press = { clientX, clientY, target, view: this.view, moved: false };
      svg.setPointerCapture(pointerId);
    };
    svg.onpointermove = ({ clientX, clientY }) => {
      if (!press) return;
      const dx = clientX - press.clientX, dy = clientY - press.clientY;
      press.moved ||= Math.hypot(dx, dy) > 4;
      if (press.moved) this.look(press.view.x + dx, press.view.y + dy, press.view.scale);
    };
    svg.onpointerup = () => {
      if (press && !press.moved) onClick(press.target);
      press = null;
    };
    svg.onpointercancel = () => { press = null; };
    svg.addEventListener("wheel", event => {
      event.preventDefault();
      const { left, top } = svg.getBoundingClientRect();
      const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
      this.zoom(Math.exp(-pixels / (event.ctrlKey ? 120 : 500)), event.clientX - left, event.clientY - top);
    }, { passive: false });
    for (const button of section.querySelectorAll("[data-zoom]"))
      button.onclick = () => this.zoom(+button.dataset.zoom, svg.clientWidth / 2, svg.clientHeight / 2);
    section.querySelector("[data-fit]").onclick = () => this.fit();
  }

  look(x, y, scale) {
    this.view = { x, y, scale };
    this.world.setAttribute("transform", `translate(${x},${y}) scale(${scale})`);
    this.world.classList.toggle("distant", scale < 0.25);
    this.onMove(-x / scale, (this.svg.clientWidth - x) / scale);
  }

  zoom(factor, x, y) {
    const old = this.view, scale = Math.min(3, Math.max(this.fitting() / 2, old.scale * factor));
    this.look(x - (x - old.x) * scale / old.scale, y - (y - old.y) * scale / old.scale, scale);
  }

  fitting([width, height] = this.size) {
    return Math.min(1, this.svg.clientWidth / (width + 8), Math.max(1, this.svg.clientHeight - BAR - 6) / (height + 1));
  }

  fit() {
    const scale = this.fitting();
    this.look((this.svg.clientWidth - this.size[0] * scale) / 2, BAR, scale);
  }

  // The whole drawing if that can be read; else its beginning, which is `area`.
  start(area) {
    if (!area || this.fitting() >= READABLE) return this.fit();
    const scale = Math.max(READABLE, this.fitting([this.size[0], 0])), { clientWidth, clientHeight } = this.svg;
    const middle = this.size[0] * scale <= clientWidth ? this.size[0] / 2 : area.x + area.width / 2;
    this.look(clientWidth / 2 - middle * scale, BAR - (area.y * scale < clientHeight / 3 ? 0 : area.y * scale), scale);
  }

  // Moves no more than it takes to read `area`. Of one that is too large, the top and the middle are shown.
  reveal({ x, y, width, height }) {
    const old = this.view, { clientWidth, clientHeight } = this.svg;
    const scale = Math.max(READABLE, Math.min(old.scale, clientWidth / (width + 16)));
    const [w, h] = [width * scale, height * scale];
    const left = w > clientWidth - 16 ? (clientWidth - w) / 2 : Math.max(8, Math.min(old.x + x * old.scale, clientWidth - 8 - w));
    let top = old.y + y * old.scale;
    if (top < BAR || top > clientHeight) top = (clientHeight - h) / 2;
    this.look(left - x * scale, Math.max(BAR, Math.min(top, clientHeight - 8 - h)) - y * scale, scale);
  }
}
