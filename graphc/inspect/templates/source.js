// A step's C or CUDA, highlighted.
const TOKENS = new RegExp([
  /(?<comment>\/\/.*|\/\*[^]*?\*\/)/,
  /(?<directive>^[ \t]*#.*|_Pragma\(".*?"\))/,
  /\b(?<keyword>if|else|for|while|do|switch|case|break|continue|return|static|inline|const|constexpr|extern|struct|template|using|__\w+__)\b/,
  /\b(?<type>void|bool|char|int|long|unsigned|float|double|auto|idx|[fiu](?:8|16|32|64))\b/,
  /\b(?<number>0x[\da-f.]+(?:p[+-]?\d+)?\w*|\d+\.?\d*(?:e[+-]?\d+)?\w*)/,
].map(part => part.source).join("|"), "gm");

function addSource(parent, text) {
  const heading = add(parent, "h4", {}, "Generated source"), pre = add(parent, "pre", { tabindex: 0 });
  let done = 0;
  for (const { 0: token, index, groups } of text.matchAll(TOKENS)) {
    pre.append(text.slice(done, index));
    add(pre, "span", { class: Object.keys(groups).find(kind => groups[kind]) }, token);
    done = index + token.length;
  }
  pre.append(text.slice(done));
  add(heading, "button", { class: "widen" }, "Widen").onclick = () => document.body.classList.toggle("widened");
  const copy = add(heading, "button", {}, "Copy");
  copy.onclick = () => {
    getSelection().selectAllChildren(pre);
    // The clipboard's own interface is closed to a notebook's frame.
    copy.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  };
}
