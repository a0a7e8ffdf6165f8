// A page can make a model write anything. So its text only ever becomes text nodes, inside elements chosen here,
// and none of those elements can load or link to anything.

const FENCE = /^\s*(`{3,}(?=[^`]*$)|~{3,}|\$\$(?=\s*$))/;
const HEADING = /^(#{1,6})\s+(.*)/;
const ITEM = /^(\s*)(?:[-+*]|(\d{1,9})[.)])\s+/;
const HTML_TABLE = /^\s*(?:<(?:html|body)>\s*)*<table\b/i;
const RULE = /^\s*(:?)-+(:?)\s*$/;
const FIGURE = "<!-- image -->";
const DEEPEST = 12;
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0" };
const INLINE = new RegExp([
  /\\(?<escaped>[!-/:-@[-`{-~])/,
  /(?<!`)(?<ticks>`+)(?<code>[^`].*?)\k<ticks>/,
  /(?<formula>\$(?![\d.,]+ )[^$\n]+\$(?!\d))/,
  /(?<stars>\*{1,3})(?<starred>(?![\s*])(?:\\.|[^\\\n])+?)(?<!\s)\k<stars>(?!\*)/,
  /(?<![\p{L}\d_])(?<bars>_{1,3})(?<barred>(?![\s_])(?:\\.|[^\\\n])+?)(?<!\s)\k<bars>(?![\p{L}\d_])/u,
  /&(?:(?<entity>amp|lt|gt|quot|apos|nbsp)|#(?<point>\d{1,6}|x[\da-fA-F]{1,5}));/,
  /<br ?\/?>/,
].map((part) => part.source).join("|"), "gu");

export function render(markdown) {
  return blocks(markdown.split(/\r?\n/), 0);
}

function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

function blocks(lines, depth) {
  const nodes = [];
  let at = 0;
  const takeWhile = (wanted) => {
    const start = at;
    while (at < lines.length && wanted(lines[at])) at++;
    return lines.slice(start, at);
  };
  const atTable = () => lines[at].includes("|") && lines[at + 1]?.includes("|")
    && cells(lines[at + 1]).every((cell) => RULE.test(cell));
  const atBlock = () => [FENCE, HEADING, ITEM, HTML_TABLE].some((start) => start.test(lines[at])) || atTable();

  while (at < lines.length) {
    const line = lines[at];
    let match;
    if (!line.trim()) {
      at++;
    } else if (line === FIGURE) {
      nodes.push(element("p", ["Picture"], { className: "figure" }));
      at++;
    } else if ((match = /^\$\$(.+)\$\$$/.exec(line))) {
      nodes.push(element("pre", [match[1]]));
      at++;
    } else if ((match = FENCE.exec(line))) {
      at++;
      nodes.push(element("pre", [takeWhile((next) => !next.trim().startsWith(match[1])).join("\n")]));
      at++;
    } else if ((match = HEADING.exec(line))) {
      nodes.push(element(`h${Math.min(match[1].length + 3, 6)}`, inline(match[2]))); // h1 to h3 are the page's own
      at++;
    } else if (HTML_TABLE.test(line)) {
      const source = [...takeWhile((next) => !/<\/table>/i.test(next)), lines[at] ?? ""].join("\n");
      const [inside] = source.split(/<\/table>(?:\s*<\/(?:body|html)>)*/i, 1);
      nodes.push(htmlTable(inside));
      lines[at] = source.slice(inside.length).replace(/^(?:\s*<\/(?:table|body|html)>)+/i, "");
    } else if (atTable()) {
      nodes.push(pipeTable(takeWhile((next) => next.includes("|"))));
    } else if (depth < DEEPEST && (match = ITEM.exec(line))) {
      const list = match[2] ? element("ol", [], { start: match[2] }) : element("ul");
      const indent = match[1].length;
      for (let item; (item = ITEM.exec(lines[at] ?? "")) && !item[2] === !match[2];) {
        const first = lines[at++].slice(item[0].length);
        const rest = takeWhile((next) => !next.trim() || next.search(/\S/) > indent);
        const outdented = rest.map((next) => next.slice(Math.min(next.search(/\S|$/), item[0].length)));
        list.append(element("li", blocks([first, ...outdented], depth + 1), item[2] ? { value: item[2] } : {}));
      }
      nodes.push(list);
    } else {
      at++;
      nodes.push(element("p", inline([line, ...takeWhile((next) => next.trim() && !atBlock())].join("\n"))));
    }
  }
  return nodes;
}

function inline(text) {
  const nodes = [];
  let at = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(at, match.index), span(match.groups));
    at = match.index + match[0].length;
  }
  return [...nodes, text.slice(at)];
}

function span({ escaped, code, formula, stars, starred, bars, barred, entity, point }) {
  if (code) return element("code", [code]);
  if (point) return String.fromCodePoint(Number(`0${point}`));
  if (stars || bars) {
    const marks = (stars ?? bars).length, inside = inline(starred ?? barred);
    return marks === 1 ? element("em", inside) : element("strong", marks === 2 ? inside : [element("em", inside)]);
  }
  return escaped ?? formula ?? ENTITIES[entity] ?? element("br");
}

function cells(line) {
  return line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
}

function pipeTable([head, rule, ...body]) {
  const sides = cells(rule).map((cell) => RULE.exec(cell)).map(([, left, right]) => right && (left ? "center" : "right"));
  const row = (line, tag) => element("tr", cells(line).map(
    (cell, column) => element(tag, inline(cell.trim()), { className: sides[column] ?? "" })));
  return scrolling(element("table", [row(head, "th"), ...body.map((line) => row(line, "td"))]));
}

function htmlTable(source) {
  const table = element("table");
  let row, holder;
  // Odd pieces are the table's own tags. Any other tag stays in the text.
  source.split(/(<\/?(?:html|body|table|thead|tbody|tfoot|caption|tr|th|td)\b[^<>]*>)/i).forEach((piece, place) => {
    const tag = place % 2 ? /\/?\w+/.exec(piece)[0].toLowerCase() : null;
    const count = (name) => new RegExp(`\\s${name}\\s*=\\s*["']?(\\d+)`, "i").exec(piece)?.[1] ?? 1;
    if (tag === "tr") {
      [row, holder] = [table.insertRow(), null];
    } else if (tag === "td" || tag === "th") {
      holder = element(tag, [], { rowSpan: count("rowspan"), colSpan: count("colspan") });
      (row ??= table.insertRow()).append(holder);
    } else if (tag) {
      holder = null;
    } else if (piece.trim()) {
      (holder ?? table.createCaption()).append(element("span", inline(piece.trim())));
    }
  });
  return scrolling(table);
}

function scrolling(table) {
  return element("div", [table], { className: "table", tabIndex: 0, role: "group", ariaLabel: "Table" });
}
