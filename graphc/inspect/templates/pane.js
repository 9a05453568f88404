// One of the two graphs. It draws what is not folded away, and can be walked with the keyboard.
const ROW = 18, PADDING = 8;

class Pane {
  constructor(section, { top, far }, select, toggle) {
    this.top = items[top];
    this.far = far.map(([from, to, label]) => ({ from: items[from], to: items[to], label }));
    this.marks = {};  // the items, by class
    this.viewport = new Viewport(section, target => {
      const item = items[target.closest(".row")?.dataset.item];
      item?.fold ? toggle(item) : select(item);
    }, (left, right) => this.keepTitlesBetween(left, right));
    this.viewport.svg.addEventListener("keydown", event => this.onKey(event, select, toggle));
    this.render();
    // In a notebook, or behind a tab, it has no size yet.
    new ResizeObserver(() => this.start()).observe(this.viewport.svg);
  }

  start() {
    if (this.viewport.view || !this.viewport.svg.clientWidth) return;
    const shown = [...this.shown.values()];
    this.viewport.start((shown.find(({ item }) => item.kind === "input") ?? shown[0])?.area);
    this.reveal(this.wanted);
  }

  // `anchor` stays where it is on the screen.
  render(anchor) {
    const { viewport } = this, before = this.shown?.get(anchor)?.area, hadFocus = viewport.svg.contains(document.activeElement);
    const arranged = arrange(this.top);
    viewport.world.replaceChildren();
    viewport.size = arranged.size;
    [this.frames, this.wires, this.boxes, this.overlay] = [0, 1, 2, 3].map(() => draw(viewport.world, "g"));
    this.shown = new Map();  // in the order of reading
    this.wiresOf = new Map();
    this.titles = [];  // of the open folds
    this.stubs = new Set(this.far.flatMap(({ from, to }) => [from, to]));
    this.drawInside(arranged, 0, 0);
    const after = this.shown.get(anchor)?.area;
    if (before && after && viewport.view) {
      const { x, y, scale } = viewport.view;
      viewport.look(x + (before.x - after.x + (before.width - after.width) / 2) * scale, y + (before.y - after.y) * scale, scale);
    }
    for (const [name, marked] of Object.entries(this.marks)) this.mark(name, marked);
    this.focus(this.current ? standIn(this.current) : this.shown.keys().next().value, hadFocus);
  }

  drawInside({ members, wires }, left, top) {
    for (const wire of wires) this.drawWire(wire, left, top);
    const inOrder = members.filter(member => member.item).sort((a, b) => a.planned.centre[1] - b.planned.centre[1] || a.corner[0] - b.corner[0]);
    for (const { item, inside, corner, size: [width, height] } of inOrder) {
      const area = { x: left + corner[0], y: top + corner[1], width, height };
      this.drawBox(item, area, inside);
      if (inside) this.drawInside(inside, area.x, area.y);
    }
  }

  drawWire({ path, label, labelAt: [x, y], wide, goesOn, from, to }, left, top) {
    const classes = ["edge", wide && hasPromotion && "wide", goesOn && "going-on"].filter(Boolean).join(" ");
    const group = draw(this.wires, "g", { class: classes, transform: `translate(${left},${top})` });
    for (const d of path) draw(group, "path", { d });
    if (label) draw(group, "text", { x: x + 3, y: y + 3 }, label);
    for (const { item } of [from, to]) this.wiresOf.set(item, [...this.wiresOf.get(item) ?? [], group]);
  }

  drawBox(item, area, isFrame) {
    const { x, y, width, height } = area, rx = item.fold || item.kind === "step" ? 4 : 9;
    const classes = [item.kind, item.fold && "fold", isFrame && "open", item.hoisted && "hoisted", item.promotes && "promotes"];
    const common = { class: classes.filter(Boolean).join(" "), transform: `translate(${x},${y})` };
    const box = draw(this.boxes, "g", common);
    draw(isFrame ? draw(this.frames, "g", { ...common, class: `around ${item.kind}-frame` }) : box, "rect", { class: "frame", width, height, rx });
    if (this.stubs.has(item)) draw(box, "circle", { class: "stub", cx: width, cy: height / 2, r: 3 });
    [item, ...item.rows].forEach((own, place) => {
      const element = this.drawRow(box, own, place, width, rx - 1);
      this.shown.set(own, { item: own, element, area: place ? { x, y: y + place * ROW, width, height: ROW } : area });
    });
    if (isFrame) this.titles.push({ area, texts: box.querySelectorAll("text") });
    if (item.more) draw(box, "text", { class: "aside", x: PADDING, y: height - 7 }, item.more);
  }

  drawRow(box, item, place, width, rx) {
    const row = draw(box, "g", {
      class: place ? "row" : "row first", "data-item": item.id, role: "treeitem", tabindex: -1, "aria-label": item.title,
      ...item.fold && { "aria-expanded": isOpen(item) },
    });
    const area = { x: 2, y: 2 + place * ROW, width: width - 4, height: ROW, rx }, y = area.y + 13;
    draw(row, "rect", area);
    if (item.seconds) draw(row, "rect", { ...area, class: "heat", width: area.width * item.seconds / allSeconds });
    const text = draw(row, "text", { x: PADDING, y }, (item.fold ? (isOpen(item) ? "− " : "+ ") : "") + item.label);
    if (item.aside) draw(text, "tspan", { class: "aside" }, ` ${item.aside}`);
    if (item.cost) draw(row, "text", { class: "cost", x: width - PADDING, y }, item.cost);
    return row;
  }

  // A frame may be wider than the pane.
  keepTitlesBetween(left, right) {
    for (const { area: { x, width }, texts: [name, cost] } of this.titles) {
      name.setAttribute("x", Math.min(Math.max(0, left - x), Math.max(0, width - 300)) + PADDING);
      cost?.setAttribute("x", Math.max(Math.min(width, right - x), Math.min(width, 300)) - PADDING);
    }
  }

  // What is folded away is marked on its fold.
  mark(name, marked) {
    this.marks[name] = marked;
    for (const element of this.boxes.querySelectorAll(`.${name}`)) element.classList.remove(name);
    for (const item of marked) this.shown.get(standIn(item))?.element.classList.add(name);
    if (name === "chosen") this.lightEdgesOf(marked[0]?.kind === "row" ? marked[0].parent : marked[0]);
  }

  lightEdgesOf(item) {
    for (const wire of this.wires.querySelectorAll(".lit")) wire.classList.remove("lit");
    this.overlay.replaceChildren();
    if (!this.shown.has(item)) return;
    for (const wire of this.wiresOf.get(item) ?? []) wire.classList.add("lit");
    for (const { from, to, label } of this.far.filter(edge => edge.from === item || edge.to === item)) {
      const [[x0, y0], [x1, y1]] = [from, to].map(end => this.shown.get(standIn(end)).area).map(({ x, y, width }) => [x + width + 1, y + 11]);
      const group = draw(this.overlay, "g", { class: "edge far lit" }), bend = Math.max(x0, x1) + 70;
      draw(draw(group, "path", { d: `M${x0},${y0} C${bend},${y0} ${bend},${y1} ${x1},${y1}` }), "title", {}, label);
    }
  }

  reveal(item) {
    this.wanted = item;
    if (!this.shown.has(item)) return;
    this.focus(item, false);
    if (this.viewport.view && this.viewport.svg.clientWidth) this.viewport.reveal(this.shown.get(item).area);
  }

  // One row at a time is a stop for the Tab key.
  focus(item, takesFocus) {
    this.shown.get(this.current)?.element.setAttribute("tabindex", -1);
    const element = this.shown.get(this.current = item)?.element;
    element?.setAttribute("tabindex", 0);
    if (takesFocus) element?.focus({ preventScroll: true });
  }

  onKey(event, select, toggle) {
    const item = items[event.target.dataset.item], order = [...this.shown.keys()], place = order.indexOf(item);
    const go = other => this.shown.has(other) && (this.reveal(other), this.focus(other, true));
    const action = {
      ArrowDown: () => go(order[place + 1]),
      ArrowUp: () => go(order[place - 1]),
      Home: () => go(order[0]),
      End: () => go(order.at(-1)),
      ArrowRight: () => item.fold && !isOpen(item) ? toggle(item) : go(order[place + 1]),
      ArrowLeft: () => item.fold && isOpen(item) ? toggle(item) : go(item.parent),
      Enter: () => select(item),
      " ": () => select(item),
    }[event.key];
    if (!item || !action || event.altKey) return;
    event.preventDefault();
    action();
  }
}
