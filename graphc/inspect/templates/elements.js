// Everything on the page is built by these two, which never parse text as markup.
function build(element, parent, attributes, text) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  return parent.appendChild(element);
}
const add = (parent, tag, attributes = {}, text) => build(document.createElement(tag), parent, attributes, text);
const draw = (parent, tag, attributes = {}, text) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), parent, attributes, text);

function inBytes(count) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${+(count / 1024 ** power).toFixed(2)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

const inMilliseconds = seconds => `${+(seconds * 1e3).toPrecision(3)} ms`;
const counted = (count, one, many = `${one}s`) => `${count} ${count === 1 ? one : many}`;
const total = numbers => numbers.reduce((sum, number) => sum + number, 0);
const byId = id => document.getElementById(id);
