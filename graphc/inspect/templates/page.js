// Selection, folding and search, across the panes, the outline, the panel and the chart.
const panes = ["written", "run"].map((id, side) => new Pane(byId(id), data.panes[side], select, toggle));
const outline = new Outline(byId("outline"), panes[0].top, select, toggle);
const memory = new Memory(byId("memory"), select);
const details = new Details(byId("details"), byId("grip"), memory, select);
let selected;

const fragmentOf = item => `#${encodeURI(item?.key.toWellFormed() ?? "")}`;

// The URL holds the selection. A notebook's frame has none, and is not to add to the notebook's history.
function select(item) {
  if (item !== selected && location.protocol !== "about:") history.pushState(null, "", fragmentOf(item));
  show(item);
}
const showSelectionOfUrl = () => show(items.find(item => fragmentOf(item) === location.hash));

function show(item) {
  selected = item;
  const targets = panes.map(pane => [item, item?.links[0]].find(each => each?.pane === pane.top.pane));
  const closed = targets.filter(Boolean).flatMap(target => [...ancestors(target)]).filter(outer => outer.fold && !isOpen(outer));
  for (const fold of closed) unfolded.add(fold.fold);
  panes.forEach((pane, side) => {
    if (closed.length) pane.render();
    pane.mark("chosen", item ? [item] : []);
    pane.mark("linked", item?.links ?? []);
    pane.reveal(targets[side]);
  });
  const step = item && stepOf(item), hadFocus = details.panel.contains(document.activeElement);
  details.show(item, step);
  if (hadFocus) details.panel.focus();
  outline.show(item);
  memory.show(step);
}

function toggle(fold) {
  unfolded.delete(fold.fold) || unfolded.add(fold.fold);
  for (const pane of panes) pane.render([fold, ...fold.links].find(each => each.pane === pane.top.pane));
  select(fold);
}

function showTab(name) {
  document.body.dataset.tab = name;
  for (const tab of byId("tabs").children) tab.setAttribute("aria-pressed", tab.dataset.tab === name);
  for (const pane of panes) pane.reveal(pane.wanted);
}
for (const tab of byId("tabs").children) tab.onclick = () => showTab(tab.dataset.tab);

let matches = [], current = -1;

function showCount() {
  const count = counted(matches.length, "match", "matches");
  byId("found").textContent = !byId("search").value.trim() ? "" : current < 0 ? count : `${current + 1} of ${count}`;
}

byId("search").oninput = ({ target }) => {
  [matches, current] = [search(target.value), -1];
  for (const pane of panes) pane.mark("match", matches);
  matches.length ? details.showMatches(matches) : details.show(selected, selected && stepOf(selected));
  showCount();
};
byId("search").onkeydown = ({ key, shiftKey }) => {
  if (key !== "Enter" || !matches.length) return;
  current = (shiftKey ? Math.max(current, 0) - 1 + matches.length : current + 1) % matches.length;
  select(matches[current]);
  showCount();
};
document.onkeydown = event => {
  if (event.key === "Escape") select(undefined);
  if (event.key === "/" && event.target !== byId("search")) event.preventDefault(), byId("search").focus();
};
onpopstate = showSelectionOfUrl;
showTab("written");
showSelectionOfUrl();
