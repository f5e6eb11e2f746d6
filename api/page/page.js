// The status page. Whatever comes from the server enters the document as a text node or an attribute, never as markup.
"use strict";

const REFRESH_MS = 2000;
const LINK_MARGIN_MS = 10 * 60 * 1000; // before a signed link expires, it is replaced
const CHARTS = ["Loss", "Gradient norm", "Tokens a second"]; // a point of a curve is its step, and then these
const SVG_TAGS = new Set(["svg", "line", "polyline", "circle", "text"]);

const links = new Map();
const byId = (id) => document.getElementById(id);
const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);
const brief = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });
const number = (value) => (value && Math.abs(value) < 0.001 ? value.toExponential(1) : brief.format(value));

function make(tag, attributes, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const row = (...cells) => make("tr", {}, ...cells.map((cell) => make("td", {}, ...[cell].flat())));
const state = (name) => make("span", { class: "state", "data-state": name }, name);

// What has not changed stays, and with it the user's selection and focus.
function show(id, children) {
  const old = [...byId(id).children];
  children.forEach((child, i) => {
    if (!old[i]) byId(id).append(child);
    else if (!old[i].isEqualNode(child)) old[i].replaceWith(child);
  });
  old.slice(children.length).forEach((child) => child.remove());
}

async function get(path) {
  const response = await fetch(path, { headers: { "X-API-Key": sessionStorage.apiKey } });
  if (!response.ok) throw response;
  return response.json();
}

function chart(title, points) {
  const [left, right, top, bottom] = [56, 334, 8, 92];
  const values = points.map(([, value]) => value);
  const [low, high] = [Math.min(0, ...values), Math.max(0, ...values)];
  const [[first], [last, latest]] = [points[0], points.at(-1)];
  const x = (step) => (left + ((right - left) * (step - first)) / (last - first || 1)).toFixed(1);
  const y = (value) => bottom - ((bottom - top) * (value - low)) / (high - low || 1);
  const rule = (value) => [
    make("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    make("text", { x: left - 6, y: y(value) + 3, "text-anchor": "end" }, number(value)),
  ];
  const drawing = make(
    "svg",
    { viewBox: "0 0 340 108", role: "img", "aria-label": `${title}, from step ${first} to ${last}` },
    ...[low, (low + high) / 2, high].flatMap(rule),
    make("polyline", { points: points.map(([step, value]) => `${x(step)},${y(value).toFixed(1)}`).join(" ") }),
    make("circle", { cx: x(last), cy: y(latest), r: 2.5 }),
    make("text", { x: left, y: bottom + 14 }, `step ${first}`),
    make("text", { x: right, y: bottom + 14, "text-anchor": "end" }, last > first ? last : ""),
  );
  return make("figure", {}, make("figcaption", {}, `${title} `, make("b", {}, number(latest))), drawing);
}

function runCard(run, name) {
  const facts = [name && run.id, run.tenant, run.base_model, `rank ${run.lora_rank}`];
  facts.push(run.step !== null && `step ${run.step}`, run.queued_requests && `${run.queued_requests} queued`);
  const charts = CHARTS.flatMap((title, i) => {
    const points = run.curve.map((point) => [point[0], point[i + 1]]).filter(([, value]) => value !== null);
    return points.length ? [chart(title, points)] : [];
  });
  return make(
    "article",
    {},
    make("h3", {}, name || run.id, state(run.state)),
    make("p", {}, facts.filter(Boolean).join(" \u00b7 ")),
    make("div", { class: "charts" }, ...charts),
  );
}

// Such as "0-3,8".
function ranges(numbers) {
  const starts = numbers.filter((each, i) => numbers[i - 1] !== each - 1);
  const ends = numbers.filter((each, i) => numbers[i + 1] !== each + 1);
  return starts.map((start, i) => (start === ends[i] ? start : `${start}-${ends[i]}`)).join(",");
}

function replicaRow(replica, ranks) {
  const place = ({ rank, host, cpus, gpus }) =>
    `rank ${rank} on ${host}, cpus ${ranges(cpus)}${gpus.length ? `, GPU ${gpus.join(", ")}` : ""}`;
  const placement = replica.ranks.map((rank) => place(ranks[rank])).join("\n");
  return row(replica.index, replica.group, state(replica.state), replica.model, placement);
}

async function checkpointRow({ tinker_path: path, time, size_bytes: size }) {
  const [run, ...rest] = path.slice("tinker://".length).split("/").map(encodeURIComponent);
  const version = `${path} ${time}`;
  if (!(Date.parse(links.get(version)?.expires) - Date.now() > LINK_MARGIN_MS))
    links.set(version, await get(`api/v1/training_runs/${run}/checkpoints/${rest.join("/")}/external_weights_urls`));
  const files = Object.entries(links.get(version).urls).map(([name, href]) =>
    make("a", { href, download: name }, name.includes("config") ? "config" : "weights"),
  );
  return row(path, new Date(time).toLocaleString(), `${number(size / 2 ** 20)} MiB`, files);
}

async function refresh() {
  const paths = ["status?curves=1", "api/v1/training_runs?limit=200", "api/v1/checkpoints?limit=20"];
  const [status, { training_runs: own }, { checkpoints }] = await Promise.all(paths.map(get));
  const names = new Map(own.map((run) => [run.training_run_id, run.user_metadata?.name]));
  const totals = {
    "tokens/s trained, last minute": "trained_per_second",
    "tokens/s sampled, last minute": "sampled_per_second",
    "training requests queued": "queued_requests",
    "sample requests queued": "queued_samples",
  };
  const total = ([label, field]) =>
    make("div", {}, make("b", {}, number(sum(status.tenants, field))), make("span", {}, label));
  const runs = status.runs.sort((a, b) => (a.state === "ended") - (b.state === "ended"));
  show("totals", Object.entries(totals).map(total));
  show("runs", runs.map((run) => runCard(run, names.get(run.id))));
  show("replicas", status.replicas.map((replica) => replicaRow(replica, status.ranks)));
  show("checkpoints", await Promise.all(checkpoints.map(checkpointRow)));
}

async function watch() {
  try {
    if (sessionStorage.apiKey && !document.hidden) {
      await refresh();
      byId("notice").textContent = "";
      document.querySelector("main").hidden = false;
    }
  } catch (failure) {
    if (failure.status === 401) sessionStorage.clear();
    byId("notice").textContent = failure.status === 401 ? "That key is wrong." : "The server does not answer.";
  }
  byId("entry").hidden = Boolean(sessionStorage.apiKey);
  byId("leave").hidden = !sessionStorage.apiKey;
  if (sessionStorage.apiKey) setTimeout(watch, REFRESH_MS);
  else document.querySelector("main").hidden = true;
}

byId("entry").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.apiKey = byId("key").value.trim();
  byId("entry").reset();
  watch();
};
byId("leave").onclick = () => {
  sessionStorage.clear();
  location.reload();
};
watch();
