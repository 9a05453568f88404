// The page's data, as contents.py writes it, with objects in place of its numbers.
const data = JSON.parse(byId("data").textContent), items = data.items;
const byKey = new Map(items.map(item => [item.key, item]));
const steps = items.filter(item => item.kind === "step");

items.forEach((item, id) => {
  item.id = id;
  item.parent = items[item.parent];
  item.links = item.links.map(link => items[link]);
  item.rows = (item.rows ?? []).map(row => items[row]);
  item.steps = item.steps?.map(number => byKey.get(`step-${number}`));
  item.children = item.layout?.members.map(member => items[member.item]).filter(Boolean);
});
for (const block of data.blocks) block.step = items[block.step];

const allSeconds = total(steps.map(step => step.seconds ?? 0));
const hasPromotion = items.some(item => item.promotes);
const inPercent = seconds => `${(100 * seconds / allSeconds).toFixed(seconds < allSeconds / 10 ? 1 : 0)}%`;

function* ancestors(item) {
  while ((item = item.parent)) yield item;
}

// The step that computes an item.
function stepOf(item) {
  const run = item.pane === "run" || item.fold ? item : item.links[0];
  return [run, run?.parent].find(each => each?.kind === "step");
}

// The keys of the folds that are open. The two panes share them, and so unfold together.
const unfolded = new Set(items.filter(item => item.open).map(item => item.fold));
const isOpen = item => unfolded.has(item.fold);

// Itself, or the closed fold that hides it.
const standIn = item => [...ancestors(item)].findLast(outer => outer.fold && !isOpen(outer)) ?? item;
