// Polls the controller, and shows its nodes. The _page*.js files are served as one module, with this one last.
// Whatever comes from the server goes in as text. The page's policy makes the browser refuse to parse it as markup.

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
// A proxy may serve the page at a prefix that lacks its last slash.
const BASE = location.origin + location.pathname.replace(/\/?$/, "/");

const byId = (id) => document.getElementById(id);
const count = (value) => value.toLocaleString("en");
const plural = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

const plots = new Plots();
let apiKey = "";
let pollNow = () => {};

function call(path, options) {
  // Without a key the header is left alone, since a proxy may have its own login.
  const key = apiKey && { Authorization: `Bearer ${apiKey}` };
  const headers = { "Content-Type": "application/json", "Baton-Page": "1", ...key };
  return fetch(BASE + path, { ...options, headers, cache: "no-store" });
}

function element(tag, content, className = "") {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...[content].flat());
  return made;
}

// Makes the children of `parent` equal to `wanted`. It touches only what differs, so that selected text stays selected.
function update(parent, ...wanted) {
  for (const [index, item] of wanted.entries()) {
    const [old, fresh] = [parent.childNodes[index], item instanceof Node ? item : new Text(item)];
    if (!old) parent.append(fresh);
    else if (old.cloneNode().isEqualNode(fresh.cloneNode())) update(old, ...fresh.childNodes);
    else old.replaceWith(fresh);
  }
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(value || 1) / 10));
  return `${figure(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function setState(badge, state) {
  if (badge.dataset.state !== state) badge.textContent = badge.dataset.state = state;
  return badge;
}

function nodeRow(node) {
  const pool = Object.assign(element("progress", []), { max: node.blocks_total || 1, value: node.blocks_held });
  const state = node.problem && node.state === "starting" ? "unavailable" : node.state;
  const counts = [node.running, node.waiting, node.requests_served, node.preemptions].map(count);
  return element("tr", [
    element("td", node.id),
    element("td", setState(element("span", [], "badge"), state)),
    element("td", [pool, `${count(node.blocks_held)} of ${count(node.blocks_total)}`]),
    ...[...counts, bytes(node.kv_bytes_sent + node.kv_bytes_received)].map((text) => element("td", text, "number")),
    element("td", count(node.tensor_parallel_size), "number"),
    element("td", node.kernel),
    element("td", node.address),
  ]);
}

function showPlanner({ leader, wanted_prefill, wanted_decode, notes, decisions }) {
  const line = ({ time_s, reason }) => [element("small", new Date(1000 * time_s).toLocaleString()), " ", reason];
  update(byId("wanted"), `${leader} wants ${wanted_prefill} prefill, ${wanted_decode} decode`);
  update(byId("planner-notes"), ...notes.map((text) => element("li", text)));
  update(byId("decisions"), ...decisions.map((each) => element("li", line(each))).reverse());
}

function show(status) {
  const { nodes, controllers, hosts, counters } = status;
  const inRole = (role) => `${nodes.filter((node) => node.role === role).length} ${role}`;
  const whose = `These and the plots are of ${status.controller}, one of ${controllers.length}`;
  const where = hosts.length ? `, on ${plural(hosts.length, "host")}` : "";
  const problems = nodes.filter((node) => node.problem).map((node) => `${node.id}: ${node.problem}`);
  if (status.rollout) problems.push(status.rollout);
  update(byId("model"), status.model);
  update(byId("controller"), controllers.length > 1 ? whose : "");
  for (const [phase, requests] of Object.entries(status.phases)) update(byId(`phase-${phase}`), count(requests));
  update(byId("shape"), `${inRole("prefill")}, ${inRole("decode")}${where}`);
  update(byId("nodes"), ...nodes.map(nodeRow));
  update(byId("problems"), ...[...problems, ...status.etcd_problems].map((text) => element("li", text)));
  [byId("plots").hidden, byId("no-metrics").hidden] = [!counters, Boolean(counters)];
  byId("planner").hidden = !status.planner;
  if (status.planner) showPlanner(status.planner);
  if (counters) plots.add(status);
  byId("cluster").hidden = false;
}

function setHealth(state, notice = "") {
  setState(byId("health"), state);
  if (byId("notice").textContent !== notice) byId("notice").textContent = notice;
  byId("cluster").classList.toggle("stale", state === "away");
}

function healthOf({ healthy, nodes, etcd_problems }) {
  const drained = nodes.find((node) => node.role === "decode" && node.state.startsWith("drain"));
  if (!healthy && drained) {
    return ["drained", `${drained.id} is ${drained.state}, so requests wait. Run: baton admin resume ${drained.id}`];
  }
  if (!healthy) return ["not ready", "The cluster is not ready: it waits for its nodes."];
  const troubled = [...nodes.filter((node) => node.problem).map((node) => node.id), ...(etcd_problems[0] ? ["etcd"] : [])];
  if (troubled.length) return ["degraded", `The cluster is degraded. See ${troubled.join(", ")} under Nodes.`];
  return ["serving"];
}

function askForKey() {
  setHealth("locked");
  if (!byId("login").hidden) return;
  byId("key-error").textContent = apiKey && "That key was refused.";
  [byId("cluster").hidden, byId("login").hidden] = [true, false];
  byId("key").focus();
}

function takeKey(event) {
  event.preventDefault();
  apiKey = byId("key").value.trim();
  byId("login").reset();
  byId("login").hidden = true;
  pollNow();
}

async function poll() {
  const keySent = apiKey;
  const reply = await call("_status", { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (reply.status === 401) return keySent === apiKey ? askForKey() : poll();
  if (!reply.ok) throw new Error(`status ${reply.status}`);
  const status = await reply.json();
  byId("login").hidden = true;
  show(status);
  setHealth(...healthOf(status));
}

byId("login").onsubmit = takeKey;
wirePromptBox();
for (;;) {
  if (!document.hidden) {
    await poll().catch((error) => {
      console.warn(error);
      setHealth("away", "The controller does not answer, so any figures below are old. This page keeps trying.");
    });
  }
  await new Promise((resolve) => setTimeout((pollNow = resolve), POLL_MS));
}
