// Picks the view that the URL names, keeps it fresh, and says when it cannot.

import * as api from "./api.js";
import { calendar } from "./calendar.js";
import { h, redraw, render } from "./dom.js";
import { job } from "./job.js";
import { jobs } from "./jobs.js";
import { node } from "./node.js";
import { overview } from "./overview.js";
import { badge, here, hint, href, withCode } from "./parts.js";
import { leavePlace, restorePlace } from "./places.js";
import { results } from "./results.js";
import { usage } from "./usage.js";
import { moment, sentence } from "./words.js";

const VIEWS = [
  [/^$/, overview],
  [/^jobs$/, jobs],
  [/^jobs\/([\d.]+)$/, job],
  [/^jobs\/(\d+)\/results$/, results],
  [/^nodes\/([-\w.]+)$/, node],
  [/^calendar$/, calendar],
  [/^usage$/, usage],
];
const TABS = { "": "Overview", jobs: "Jobs", calendar: "Calendar", usage: "Usage" };
const WANTED_LASTS_MS = 15 * 60 * 1000;
const [top, notice, main] = ["top", "notice", "view"].map((id) => document.getElementById(id));
let route,
  view,
  timer,
  me,
  heardAt,
  lost,
  turn = 0;

/** A link from a terminal opens in a new tab, which then goes where a tab was refused just before. */
function takeWanted() {
  const { hash, at } = JSON.parse(api.shared(" wanted") ?? "{}");
  api.shared(" wanted", "{}");
  if (route) return href(route.path, route.fields);
  return Date.now() - at < WANTED_LASTS_MS ? hash : "#/";
}

function navigate() {
  const key = location.hash.match(/^#key=([-\w]+)/);
  if (key) {
    api.signIn(key[1]);
    history.replaceState(null, "", takeWanted()); // so that a copied address gives nothing away
  } else api.forgetLink();
  leavePlace();
  const before = route;
  const { path } = (route = here());
  if (before?.path !== path) {
    const [pattern, make] = VIEWS.find(([pattern]) => pattern.test(path)) ?? [];
    view = make?.(path.match(pattern)[1], { me: () => me, refresh });
    render(main);
    if (before) main.focus({ preventScroll: true });
  }
  if (before && before.path !== path) scrollTo(0, 0);
  drawHeader();
  refresh();
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++turn;
  let pause = 1000;
  try {
    if (!view) throw new api.Refusal(404, "there is no such view");
    const [data, who] = await Promise.all([view.load(route), me ?? api.get("me")]);
    if (mine !== turn) return;
    [me, heardAt, lost] = [who, Date.now() / 1000, null];
    document.title = `${view.title(data)} · Hirsel`;
    redraw(main, view.draw(data, route, api.poolTime()));
    restorePlace(main);
    pause = view.every ?? Math.max(100, api.staleAt - performance.now() + 10);
  } catch (error) {
    if (mine !== turn) return;
    if (!(error instanceof api.Refusal)) throw error;
    lost = [400, 403, 404, 409].includes(error.status) ? null : error;
    if (error.status === 401) api.shared(" wanted", JSON.stringify({ hash: location.hash, at: Date.now() }));
    if (!lost) render(main, hint(withCode(`${sentence(error.message)}.`)));
  } finally {
    if (mine === turn) {
      drawHeader();
      if (!document.hidden) timer = setTimeout(refresh, pause);
    }
  }
}

function drawHeader() {
  const tab = route.path.split("/")[0].replace("nodes", "");
  const links = Object.entries(TABS).map(([path, name]) =>
    h("a", { href: href(path), "aria-current": path === tab && "page" }, name),
  );
  render(
    top,
    h("a.brand", { href: href("") }, h("img", { src: "icon.svg", alt: "" }), "Hirsel"),
    h("nav", { "aria-label": "Views" }, links),
    h(
      "span.who",
      me && h("span.quiet", me.user),
      lost ? badge("lost", "not live") : heardAt && badge("up", "live"),
    ),
  );
  main.classList.toggle("stale", Boolean(lost));
  const since = heardAt ? ` What you see is from ${moment(heardAt)}.` : "";
  const link = api.linkRefused ? "That link is out of date. " : "";
  const words =
    lost?.status === 401
      ? `${link}You are not signed in. Run \`hirsel dashboard\`, and open the link that it prints.`
      : lost
        ? `Connection lost: ${lost.message}.${since} Trying again…`
        : link && `${link}You are still signed in by a newer one.`;
  render(notice, words && h("p", withCode(words)));
}

addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("keydown", (event) => {
  const search = main.querySelector("input");
  if (event.key === "/" && search && !event.target.closest("input, dialog")) {
    event.preventDefault();
    search.focus();
  }
});
navigate();
