// The pool's HTTP API, which is all that the page uses.

const STORED = `hirsel ${location.pathname}`;
const TIMEOUT_MS = 8000;
let key = null; // for a browser that stores nothing

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function signIn(given) {
  key = given;
  try {
    localStorage.setItem(STORED, given);
  } catch {}
}

function storedKey() {
  try {
    return localStorage.getItem(STORED) ?? key;
  } catch {
    return key;
  }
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

async function call(path, options, timeout = TIMEOUT_MS) {
  let response, answer;
  try {
    const headers = { "X-Hirsel-Key": storedKey() ?? "", "Content-Type": "application/json" };
    response = await fetch(`v1/${path}`, { ...options, headers, signal: AbortSignal.timeout(timeout) });
    answer = await response.json();
  } catch (error) {
    throw new Refusal(
      0,
      error.name === "TimeoutError" ? "it does not answer" : "the dashboard cannot be reached",
    );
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
