// Builds and updates the page. Every string becomes a text node or an attribute, and never markup.

const SVG = new Set(["svg", "path", "line", "rect"]);
const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

/** Spells out control characters, and those that would turn the text around them. */
export function visible(text) {
  return String(text).replace(UNSEEN, (char) => {
    const code = char.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

const listed = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : document.createTextNode(visible(child))));

/** `h("a.big", {href}, "text")`. An attribute or a child that is false or null is left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  element.classList.add(...classes);
  element.handlers = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value == null) continue;
    if (name.startsWith("on")) element[name] = element.handlers[name] = value;
    else if (name === "style") Object.assign(element.style, value);
    else if (name === "class") element.classList.add(value);
    else element.setAttribute(name, value === true ? "" : visible(value));
  }
  element.append(...listed(children));
  return element;
}

/** Changes only what differs, so that focus, selection and scrolling outlast an update. */
export function render(parent, ...children) {
  const wanted = listed(children);
  for (const node of [...parent.childNodes]) {
    // What was built once and is shown again, such as a log, stays put while those before it come and go.
    if (wanted.includes(node)) {
      const at = wanted.indexOf(node);
      while ([...parent.childNodes].indexOf(node) > at) node.previousSibling.remove();
      while ([...parent.childNodes].indexOf(node) < at) node.before(document.createComment(""));
    }
  }
  wanted.forEach((node, at) => {
    const present = parent.childNodes[at];
    if (!present) parent.append(node);
    else if (present === node) return;
    else if (present.nodeName !== node.nodeName || present.lasting || node.lasting) present.replaceWith(node);
    else if (node.nodeType !== Node.TEXT_NODE) update(present, node);
    else if (present.data !== node.data) present.data = node.data;
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

/** Rows move as others come and go. The focus stays with its link, or if that is gone, near where it was. */
export function redraw(parent, ...children) {
  const held = document.activeElement;
  const [link, around] = [linkOf(held), held?.parentElement?.closest("[tabindex]")];
  render(parent, ...children);
  if (link && !(held.isConnected && linkOf(held) === link)) focusLink(parent, link);
  if (held && !held.isConnected && document.activeElement === document.body)
    (around?.isConnected ? around : parent).focus({ preventScroll: true });
}

export const linkOf = (element) => element?.href && `${element.href} ${element.text}`;
export const focusLink = (parent, link) =>
  [...parent.querySelectorAll("a")].find((each) => linkOf(each) === link)?.focus({ preventScroll: true });

function update(present, node) {
  for (const { name } of [...present.attributes]) if (!node.hasAttribute(name)) present.removeAttribute(name);
  for (const { name, value } of node.attributes) {
    if (present.getAttribute(name) === value) continue;
    if (name === "style") present.style.cssText = value;
    else present.setAttribute(name, value);
  }
  for (const name of Object.keys({ ...present.handlers, ...node.handlers }))
    present[name] = node.handlers[name] ?? null;
  present.handlers = node.handlers;
  const value = node.value;
  render(present, [...node.childNodes]);
  if (["INPUT", "SELECT"].includes(node.nodeName) && present.value !== value) present.value = value;
}
