// Finding items by what they are called, what they read, or where they were written.
const OTHER_NAMES = { rectify: "relu", true_div: "divide", matmul: "dot gemm", dimshuffle: "transpose" };

// From what a searcher most likely means to the least. Only the first of these that has any match counts.
const FIELDS = [
  item => [item.title.replace(/^Step \S+/, ""), item.className, ...(item.tensors ?? []).map(([, name]) => name)],
  item => [item.title, item.module, item.phase, item.method, item.hoisted && "hoisted", ...(item.tensors ?? []).map(([, , type]) => type)],
  item => [...(item.lines ?? []).map(([, text]) => text), ...item.rules ?? []],
];

// A step stands for its rows, and a module as written for its other folds.
const isDistinct = item => item.fold ? item.kind === "module" && item.pane === "written" : item.kind !== "row";

let texts = null;

function search(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean), step = query.trim().match(/^step\s*([\d.]+)$/i);
  if (step) return steps.filter(({ number }) => number === step[1]);
  if (!words.length) return [];
  if (words.join() === "scratch") return [...new Set(data.blocks.filter(({ kind }) => kind === "scratch").sort((a, b) => b.nbytes - a.nbytes).map(block => block.step))];
  const candidates = items.filter(isDistinct);
  const spelt = parts => parts.filter(Boolean).join("\n").toLowerCase().replace(/\w+/g, word => Object.hasOwn(OTHER_NAMES, word) ? `${word} ${OTHER_NAMES[word]}` : word);
  texts ??= FIELDS.map(field => candidates.map(item => spelt(field(item))));
  // `features.1` is not `features.10`.
  const holds = (text, word) => text.split(word).slice(1).some(rest => !(/\d$/.test(word) && /^\d/.test(rest)));
  const has = text => words.every(word => text.includes(word) && holds(text, word));
  const found = texts.map(own => candidates.filter((_, n) => has(own[n]))).find(some => some.length) ?? [];
  // Modules and ops of that name come first, and then the steps that run or read it.
  const isCalledSo = item => (item.fold || item.kind === "node") && has(spelt([item.title.split(" = ").at(-1), item.className]));
  const rank = item => isCalledSo(item) ? 0 : item.kind === "step" ? 1 : 2;
  return found.sort((a, b) => rank(a) - rank(b));
}
