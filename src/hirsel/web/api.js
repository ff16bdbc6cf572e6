// The pool's HTTP API, which is all that the page uses.

const STORED = `hirsel ${location.pathname}`;
const TIMEOUT_MS = 8000;
let key = null; // for a browser that stores nothing
let offered = null; // the key of a link that was opened, until the dashboard takes or refuses it

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Reads, or with a value writes, what all tabs of this dashboard share. A browser may refuse to. */
export function shared(name, value) {
  try {
    if (value === undefined) return localStorage.getItem(STORED + name);
    localStorage.setItem(STORED + name, value);
  } catch {}
}

/** Whether the link that this tab was last opened with is of a dashboard that has stopped. */
export let linkRefused = false;

/** Other tabs keep their key until this one is known to work. */
export function signIn(given) {
  [offered, linkRefused] = [given, false];
}

export function forgetLink() {
  linkRefused = false;
}

export const query = (fields) => {
  const given = Object.entries(fields).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
};

/** When the latest answer will have a successor, so that the page asks neither sooner nor later. */
export let staleAt = 0;

let skew = 0;
/** The browser's own clock may be wrong. */
export const poolTime = () => Date.now() / 1000 + skew;

/** A whole number that a float would round, such as a 64-bit seed, keeps its digits as text. */
function parse(text) {
  const exact = (_, value, { source } = {}) =>
    /^-?\d+$/.test(source) && `${value}` !== source ? source : value;
  return JSON.parse(text, /: ?-?\d{16}/.test(text) ? exact : null);
}

async function call(path, options, timeout = TIMEOUT_MS) {
  const tried = offered;
  let response, answer;
  try {
    const headers = { "X-Hirsel-Key": tried ?? shared("") ?? key ?? "", "Content-Type": "application/json" };
    response = await fetch(`v1/${path}`, { ...options, headers, signal: AbortSignal.timeout(timeout) });
    answer = parse(await response.text());
  } catch (error) {
    throw new Refusal(
      0,
      error.name === "TimeoutError" ? "it does not answer" : "the dashboard cannot be reached",
    );
  }
  if (tried && response.status === 401) {
    if (offered === tried) [offered, linkRefused] = [null, true];
    return call(path, options, timeout);
  }
  // Only an answer that the dashboard has passed on has this header, even if the pool refused.
  if (tried && offered === tried && response.headers.has("X-Fresh-For")) {
    [key, offered] = [tried, null];
    shared("", key);
  }
  if (!response.ok) throw new Refusal(response.status, answer.error?.message ?? response.statusText);
  if (response.headers.has("X-Fresh-For"))
    staleAt = performance.now() + 1000 * response.headers.get("X-Fresh-For");
  if (answer.now) skew = answer.now - Date.now() / 1000;
  else if (Math.abs(Date.parse(response.headers.get("Date")) / 1000 - poolTime()) > 5) {
    skew = (Date.parse(response.headers.get("Date")) - Date.now()) / 1000;
  }
  return answer;
}

export const get = (path, fields = {}) => call(path + query(fields), {});
export const post = (path, fields, timeout) =>
  call(path, { method: "POST", body: JSON.stringify(fields) }, timeout);
