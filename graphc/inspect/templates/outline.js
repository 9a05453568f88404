// The modules as a tree, each with its share of the time. It unfolds with the panes.
class Outline {
  constructor(section, top, select, toggle) {
    this.entries = new Map();  // by the module's path
    this.addList(section, top, select, toggle);
    if (!this.entries.size) add(section, "p", { class: "quiet" }, "The graph was built in no module or function.");
  }

  // A module that is only called in a loop is listed as if the loop were not there.
  static modulesIn(fold) {
    return fold.children.flatMap(child => child.kind === "module" ? [child] : child.fold ? Outline.modulesIn(child) : []);
  }

  addList(parent, fold, select, toggle) {
    const list = add(parent, "ul");
    for (const item of Outline.modulesIn(fold)) {
      if (this.entries.has(item.module)) continue;
      const line = add(add(list, "li"), "div"), hasMore = Outline.modulesIn(item).length > 0;
      const twist = add(line, hasMore ? "button" : "span", { class: "twist" });
      const name = add(line, "button", { class: "name", title: [item.module, item.className].join(" ") });
      add(name, "bdi", {}, /^\d+$/.test(item.label) && item.className ? `${item.label} ${item.className}`.slice(0, 13) : item.label);
      const seconds = total(steps.filter(({ module }) => `${module}.`.startsWith(`${item.module}.`)).map(step => step.seconds ?? 0));
      if (seconds) add(line, "span", { class: "quiet" }, inPercent(seconds));
      name.onclick = () => select(item);
      const entry = { item, line, twist };
      this.entries.set(item.module, entry);
      if (!hasMore) continue;
      twist.onclick = () => toggle(item);
      twist.setAttribute("aria-label", `Unfold ${item.module}`);
      entry.list = this.addList(line.parentNode, item, select, toggle);
    }
    return list;
  }

  show(selected) {
    for (const [path, { item, line, twist, list }] of this.entries) {
      line.classList.toggle("chosen", path === selected?.module);
      if (!list) continue;
      list.hidden = !isOpen(item);
      twist.textContent = isOpen(item) ? "−" : "+";
      twist.setAttribute("aria-expanded", isOpen(item));
    }
    this.entries.get(selected?.module)?.line.scrollIntoView({ block: "nearest" });
  }
}
