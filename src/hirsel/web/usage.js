// GPU-hours by user, guest, pod and lease.

import { get } from "./api.js";
import { h } from "./dom.js";
import { choices, hint, href, table } from "./parts.js";
import { counted, percent, size } from "./words.js";

const PERIODS = { "24h": "Last day", "7d": "Last week", "30d": "Last 30 days" };
const hours = (value) => value.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });

export const usage = () => ({
  title: () => "Usage",
  every: 5000,
  load: (route) => get("usage", { since: route.fields.since }),
  draw({ users }, route) {
    const most = Math.max(...users.map((each) => each.gpu_hours + each.outside_gpu_hours));
    const columns = [
      "User",
      "In use, idle and outside leases",
      "GPU-hours",
      "Idle",
      "Outside leases",
      "GPUs now",
      "Quota",
    ];
    return [
      h("div.tools", h("h1", "Usage"), choices(route, "since", "Period", PERIODS, "7d")),
      users.length
        ? table(
            columns,
            users.map((each) => row(each, most)),
          )
        : hint("No GPU was used in this time. Try:", "hirsel run --gpu 1 python train.py"),
    ];
  },
});

function row({ user, kind, gpu_hours, idle_gpu_hours, outside_gpu_hours, gpus_now, quota }, most) {
  const parts = { inuse: gpu_hours - idle_gpu_hours, unused: idle_gpu_hours, foreign: outside_gpu_hours };
  const bar = Object.entries(parts).map(
    ([part, value]) => value > 0 && h(`div.part.${part}`, { style: { width: percent(value, most) } }),
  );
  const limits = quota && [
    quota.gpus != null && counted(quota.gpus, "GPU"),
    quota.cpus != null && counted(quota.cpus, "CPU"),
    quota.memory_bytes != null && `${size(quota.memory_bytes)} of RAM`,
    ...Object.entries(quota.offerings).map(([name, count]) => `${count} of ${name}`),
  ];
  return [
    user && kind === "user"
      ? h("a", { href: href("jobs", { user, whole: 1 }) }, user)
      : (user ?? "(unknown)"),
    h("div.bar.slim", { "aria-hidden": "true" }, bar),
    hours(gpu_hours),
    gpu_hours ? `${hours(idle_gpu_hours)} (${Math.round((100 * idle_gpu_hours) / gpu_hours)}%)` : "–",
    hours(outside_gpu_hours),
    gpus_now,
    limits?.filter(Boolean).join(", ") ?? "–",
  ];
}
