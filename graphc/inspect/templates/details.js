// The side panel.
const SHORT_LIST = 10;

// In a list, a step's ops come before its number and their settings.
const brief = ({ title, number }) => number ? `${title.replace(/^Step \S+ |{.*?}/g, "")} (step ${number})` : title;

class Details {
  constructor(panel, grip, memory, select) {
    Object.assign(this, { panel, memory, select });
    grip.onpointerdown = ({ pointerId }) => grip.setPointerCapture(pointerId);
    grip.onpointermove = ({ pointerId, clientX }) => grip.hasPointerCapture(pointerId) && this.resize(innerWidth - clientX);
    grip.onkeydown = ({ key }) => this.resize(panel.offsetWidth + ({ ArrowLeft: 60, ArrowRight: -60 }[key] ?? 0));
  }

  resize(width) {
    document.body.classList.remove("widened");
    document.body.style.setProperty("--details", `clamp(240px, ${width}px, 55%)`);
  }

  // An item, and then the step that computes it.
  show(item, step) {
    this.clear();
    if (!item) return this.overview(add(this.panel, "article"));
    (item.fold ? this.fold : this.box).call(this, add(this.panel, "article"), item, true);
    if (step && step !== item) this.box(add(this.panel, "article"), step, false);
  }

  showMatches(matches) {
    this.clear();
    this.list(this.panel, "Matches", matches.map(item => [item.pane === "run" ? "run" : "written", item]));
  }

  clear() {
    this.panel.replaceChildren();
    this.panel.scrollTop = 0;
  }

  // Each entry is a figure, an item to go to, and the text if that is not the item's title.
  list(parent, heading, entries, remark) {
    if (!entries.length) return;
    add(add(parent, "h4", {}, heading), "span", {}, remark);
    const list = add(parent, "div", { class: "list", "aria-label": heading });
    const addAll = some => some.forEach(([figure, item, text = brief(item)]) => {
      const button = add(list, "button", { title: `${item.title}\n${text}` });
      if (figure) add(button, "span", { class: "figure" }, figure);
      const where = [item.module, item.phase !== "forward" && !/Grad/.test(text) && item.phase].filter(Boolean).join(", ");
      if (where && !item.fold) add(button, "b", {}, `${where} `);
      add(button, "span", {}, text);
      button.onclick = () => this.select(item);
    });
    addAll(entries.slice(0, SHORT_LIST));
    if (entries.length <= SHORT_LIST) return;
    const more = add(parent, "button", { class: "more" }, `${SHORT_LIST} of ${entries.length}; show all`);
    more.onclick = () => {
      addAll(entries.slice(SHORT_LIST));
      list.children[SHORT_LIST].focus();
      more.remove();
    };
  }

  slowest(parent, among) {
    const timed = among.filter(step => step.seconds).sort((a, b) => b.seconds - a.seconds);
    this.list(parent, "Slowest steps", timed.map(step => [inMilliseconds(step.seconds), step]));
    return timed.length;
  }

  tensorsAt(parent, column, heading) {
    const bySize = column.blocks.toSorted((a, b) => b.nbytes - a.nbytes);
    const text = ({ kind, name, step }) => kind === "scratch" && step.method ? `${name}, for ${step.method}` : name;
    this.list(parent, heading, bySize.map(block => [inBytes(block.nbytes), block.step, text(block)]), inBytes(column.bytes));
  }

  overview(article) {
    add(article, "p", {}, "Click a module to unfold it, and an op or a step to see its counterpart, line, layout and kernel.");
    this.list(article, "Promotions to float64", steps.filter(step => step.promotes).map(step => ["", step]));
    this.slowest(article, steps);
    if (this.memory.peak) this.tensorsAt(article, this.memory.peak, "At the peak");
    if (!allSeconds) add(article, "p", { class: "quiet" }, "For times, call a function that has profile=True, or f.copy(profile=True).");
    add(article, "p", { class: "quiet" }, "A dot on a box stands for edges that appear when it is selected. The arrow keys walk a graph, and Enter selects.");
  }

  fold(article, item) {
    add(article, "h3", {}, [item.title, item.className && `(${item.className})`].filter(Boolean).join(" "));
    const share = item.seconds && `${inMilliseconds(item.seconds)}, ${inPercent(item.seconds)} of the time`;
    add(article, "p", {}, [counted(item.steps.length, "step"), share, item.bytes && `${inBytes(item.bytes)} of tensors`].filter(Boolean).join("; "));
    const phases = ["forward", "gradient", "update"].map(phase => [phase, total(item.steps.filter(step => step.phase === phase).map(step => step.seconds ?? 0))]);
    if (item.seconds) add(article, "p", { class: "quiet" }, phases.filter(([, seconds]) => seconds).map(([phase, seconds]) => `${phase} ${inMilliseconds(seconds)}`).join(", "));
    if (!this.slowest(article, item.steps)) this.list(article, "Steps", item.steps.map(step => ["", step]));
    const inside = fold => fold.children.flatMap(child => child.fold ? inside(child) : [child]);
    const own = new Set(item.steps), others = new Set(inside(item).filter(box => box.kind === "node").map(stepOf));
    this.list(article, "Fused into steps elsewhere", [...others].filter(step => step && !own.has(step)).map(step => ["", step]));
  }

  box(article, item, isSelected) {
    add(article, "h3", {}, item.title);
    if (item.module) add(article, "p", {}, `In ${item.module}${item.phase === "forward" ? "" : `, ${item.phase}`}`);
    if (item.note) add(article, "p", { class: "quiet" }, item.note);
    if (item.hoisted) add(article, "p", {}, "Hoisted: it was written in a loop's step, and runs once, outside the loop.");
    if (item.promotes) add(article, "p", { class: "warning" }, "It promotes to float64, so what follows runs at half the speed or less.");
    if (item.time) {
      const { seconds, flops, bytes } = item.time;
      const rates = `${(flops / seconds / 1e9).toFixed(1)} GFLOP/s, ${inBytes(bytes)} at ${(bytes / seconds / 1e9).toFixed(1)} GB/s`;
      add(article, "p", {}, `${inMilliseconds(seconds)}, ${inPercent(seconds)} of the time; ${rates}`);
    }
    if (item.method) add(article, "p", {}, `By ${item.method}`);
    if (isSelected) this.lines(article, item.lines ?? []);
    if (isSelected) this.list(article, "Counterparts", item.links.map(link => ["", link]));
    this.tensors(article, item.tensors ?? []);
    for (const [heading, entries] of [["Rules", item.rules], ["Why it is a step of its own", item.reasons]]) {
      const list = entries && (add(article, "h4", {}, heading), add(article, "ul"));
      for (const entry of entries ?? []) add(list, "li", {}, entry);
    }
    if (item.kind !== "step") return;
    const column = this.memory.columnOf(item);
    if (column) this.tensorsAt(article, column, column === this.memory.peak ? "In use, at the peak" : "In use");
    if (item.source) addSource(article, data.sources[item.source - 1]);
    else add(article, "p", { class: "quiet" }, "It has no source of its own. Source is made for the shapes of a call, and a loop holds that of its body.");
  }

  lines(article, lines) {
    for (const [label, text] of lines) {
      const [place, ...code] = text.split(":  "), line = add(article, "p");
      add(line, "span", { class: "quiet" }, `${label} ${place}`);
      if (code.length) add(line, "code", {}, code.join(":  "));
    }
  }

  tensors(article, tensors) {
    const table = tensors.length && (add(article, "h4", {}, "Tensors"), add(article, "table"));
    for (const [role, name, type, memory] of tensors) {
      const row = add(table, "tr");
      add(row, "td", {}, role);
      add(add(row, "td", {}, `${name} ${type}`), "div", { class: "quiet" }, memory);
    }
  }
}
