// Where things go once folds are open. Graphviz laid out each fold with those inside it closed. That layout is
// stretched where they stand, which keeps its order and its routes, and lets nothing overlap.
const HEADER = 22, MARGIN = 10;

// The least stretching of an axis that gives each span [from, to, length] its length.
function stretching(spans) {
  const stops = [...new Set(spans.flatMap(([from, to]) => [from, to]))].sort((a, b) => a - b);
  const pieces = stops.slice(1).map((to, n) => {
    const covering = spans.filter(span => span[0] <= stops[n] && to <= span[1]);
    return [stops[n], to, Math.max(1, ...covering.map(([start, end, length]) => length / (end - start))) - 1];
  });
  return at => at + total(pieces.map(([from, to, gain]) => gain * Math.min(Math.max(at - from, 0), to - from)));
}

// A fold's size, with its members and wires from its top left corner.
function arrange(fold, leastWidth = 0) {
  const members = fold.layout.members.map(({ item, size, centre, port, source }) => {
    const inside = items[item]?.fold && isOpen(items[item]) ? arrange(items[item], size[0]) : null;
    return { item: items[item], port, source, inside, size: inside?.size ?? size, planned: { size, centre } };
  });
  const opened = members.filter(member => member.inside);
  const [wider, taller] = [0, 1].map(axis => stretching(opened.map(({ size, planned }) => {
    const start = planned.centre[axis] - planned.size[axis] / 2;
    return [start, start + planned.size[axis], size[axis]];
  })));
  const has = side => members.some(member => member.port === side);
  const top = fold.parent ? HEADER + (has("in") ? -4 : 6) : 0, width = wider(fold.layout.size[0]);
  const size = [Math.max(width + 2 * MARGIN, leastWidth), top + taller(fold.layout.size[1]) + (has("out") ? 0 : MARGIN)];
  const moved = ([x, y]) => [wider(x) + (size[0] - width) / 2, taller(y) + top];
  for (const member of members) {
    const { centre: [x, y], size: [w, h] } = member.planned;
    const [from, to] = [moved([x - w / 2, y - h / 2]), moved([x + w / 2, y + h / 2])];
    member.corner = [0, 1].map(axis => (from[axis] + to[axis] - member.size[axis]) / 2);
  }
  return { size, members, wires: fold.layout.wires.map(wire => arrangeWire(wire, members, moved, size[1])) };
}

// Between open folds a wire has a path for each pair of ports.
function arrangeWire(wire, members, moved, height) {
  const [from, to] = wire.ends.map(end => members[end]);
  const paths = wire.sources.map(source => {
    const points = wire.curve.map(moved), last = points.length - 1;
    for (const [member, side, end, control] of [[from, "out", 0, 1], [to, "in", last, last - 1]]) {
      const point = attachment(member, side, source, wire.curve[end]);
      points[control] = points[control].map((at, axis) => at + point[axis] - points[end][axis]);
      points[end] = point;
    }
    const start = from.port ? `M${points[0][0]},0 L` : "M";
    return `${start}${points[0]} C${points.slice(1).join(" ")}${to.port ? ` V${height}` : ""}`;
  });
  const goesOn = to.port || wire.sources.every(source => portOf(to, "in", source));
  // A label keeps its distance from the nearest point of its wire.
  const distance = ([x, y]) => Math.hypot(x - wire.labelAt[0], y - wire.labelAt[1]);
  const nearest = wire.curve.reduce((best, point) => distance(point) < distance(best) ? point : best);
  const labelAt = [moved(nearest)[0] + wire.labelAt[0] - nearest[0], moved(wire.labelAt)[1]];
  return { ...wire, from, to, goesOn, path: [...new Set(paths)], labelAt };
}

const portOf = (member, side, source) => member.inside?.members.find(inner => inner.port === side && inner.source === source);

// Where a wire meets a member, given where it did while that was closed.
function attachment(member, side, source, point) {
  const { corner, size, planned } = member, port = portOf(member, side, source);
  if (port) return [corner[0] + port.corner[0] + port.size[0] / 2, corner[1] + (side === "in" ? 0 : size[1])];
  return point.map((at, axis) => corner[axis] + size[axis] * (0.5 + (at - planned.centre[axis]) / planned.size[axis]));
}
