// The bytes in use over a call: a column for each step, at its fullest.
const KINDS = { forward: "forward", gradient: "gradients", scratch: "scratch", held: "outside the arena" };

const described = ({ bytes, step }) => `${inBytes(bytes)} at step ${step.number}${step.module ? `, in ${step.module}` : ""}`;

class Memory {
  constructor(section, select) {
    const svg = section.querySelector("svg"), heading = section.querySelector("h2");
    this.columns = data.moments.map(([step, moment]) => {
      const blocks = data.blocks.filter(({ first, last }) => first <= moment && moment <= last);
      return { step: items[step], blocks, bytes: total(blocks.map(block => block.nbytes)) };
    });
    this.peak = this.columns.reduce((most, column) => column.bytes > (most?.bytes ?? 0) ? column : most, null);
    section.hidden = !this.peak;
    if (!this.peak) return;
    const { step, bytes } = this.peak;
    add(heading, "button", { id: "peak" }, `Peak: ${described(this.peak)}`).onclick = () => select(step);
    svg.setAttribute("viewBox", `0 -12 ${this.columns.length} 112`);
    let below = this.columns.map(() => 100);
    for (const [kind, name] of Object.entries(KINDS)) {
      const heights = this.columns.map(({ blocks }) => 100 * total(blocks.filter(block => block.kind === kind).map(block => block.nbytes)) / bytes);
      if (!heights.some(Boolean)) continue;
      draw(svg, "path", { class: kind, d: heights.map((height, x) => `M${x},${below[x]}h1v${-height}h-1z`).join("") });
      add(heading, "span", { class: `key ${kind}` }, name);
      below = below.map((y, x) => y - heights[x]);
    }
    draw(svg, "path", { class: "peak", d: `M${this.columns.indexOf(this.peak) + 0.5},-12V100` });
    this.now = draw(svg, "rect", { class: "now", width: 1, y: -12, height: 112 });
    const under = ({ clientX }) => {
      const { left, width } = svg.getBoundingClientRect();
      return this.columns[Math.floor((clientX - left) / width * this.columns.length)];
    };
    const tip = draw(svg, "title");
    svg.onclick = event => select(under(event)?.step);
    svg.onpointermove = event => {
      const column = under(event);
      tip.textContent = column ? described(column) : "";
    };
  }

  // A step in a native loop has its loop's.
  columnOf(step) {
    return step && this.columns.find(column => `${step.number}.`.startsWith(`${column.step.number}.`));
  }

  show(step) {
    const place = this.columns.indexOf(this.columnOf(step));
    this.now?.setAttribute("x", place < 0 ? -9 : place);
  }
}
