// Sizes, times and requests, worded as the commands word them.

export const number = (value) => value.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sentence = (text) => text[0].toUpperCase() + text.slice(1);
export const reading = (value, unit) => (value == null ? "–" : `${Math.round(value)}${unit}`);
export const percent = (part, whole) => `${whole ? Math.max(0, Math.min(100, (100 * part) / whole)) : 0}%`;

/** A measurement to so many significant digits. Whole numbers are given in full. */
export const figure = (value, digits = 4) =>
  String(Number.isInteger(value) ? value : Number(value.toPrecision(digits)));

export const shortened = (text, most) =>
  text.length > most
    ? `${text.slice(0, most)}… (and ${counted(text.length - most, "more character")})`
    : text;

/** A tie goes to the even digit, as it does in the commands. */
const tenths = (value) => Number((value % 1 === 0.25 ? value - 0.01 : value).toFixed(1));

export function size(bytes) {
  if (bytes == null) return "–";
  for (const [power, name] of [
    [40, "TiB"],
    [30, "GiB"],
    [20, "MiB"],
    [10, "KiB"],
  ]) {
    if (bytes >= 2 ** power) return `${tenths(bytes / 2 ** power)} ${name}`;
  }
  return bytes ? `${bytes} B` : "0";
}

export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  for (const [large, small, names] of [
    [86400, 3600, "dh"],
    [3600, 60, "hm"],
    [60, 1, "ms"],
  ]) {
    const rest = Math.floor((whole % large) / small);
    if (whole >= large) return `${Math.floor(whole / large)}${names[0]}${rest ? rest + names[1] : ""}`;
  }
  return `${whole}s`;
}

const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });

export function moment(at) {
  const date = new Date(at * 1000);
  return (DAY.format(date) === DAY.format() ? "" : `${DAY.format(date)}, `) + CLOCK.format(date);
}

/** A job that is cancelled while it waits for another attempt ends long after its last one. */
export const runSeconds = (job, now) =>
  job.started_at ? (job.attempts?.at(-1)?.ended_at ?? job.ended_at ?? now) - job.started_at : 0;
export const runTime = (job, now) => (job.started_at ? duration(runSeconds(job, now)) : "–");
export const tally = (tasks) =>
  Object.entries(tasks)
    .map(([state, count]) => `${number(count)} ${state}`)
    .join(", ");

export function askedFor({ gpu, ranks, most_ranks, each_node }) {
  const each = gpu?.replace(/ on one card$/, "") ?? "no GPU";
  if (each_node) return `${each} on each node`;
  return ranks > 1 || most_ranks ? `${most_ranks ? `${ranks} to ${most_ranks}` : ranks} × ${each}` : each;
}

/** Why it waits or how it ended, and whatever else there is to say. */
export function note(job, now) {
  const wait = job.estimated_start - now;
  const estimate =
    job.estimated_start && `it should start ${wait < 1 ? "shortly" : `within ${duration(wait)}`}`;
  return [job.tasks && tally(job.tasks), job.reason, job.blocked_by?.text, estimate, ...(job.warnings ?? [])]
    .filter(Boolean)
    .join("; ");
}

export const shellWords = (words) =>
  words
    .map((word) => (/^[-\w@%+=:,./]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`))
    .join(" ");
