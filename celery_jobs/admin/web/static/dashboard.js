// Keeps the part of the page marked #live fresh, and says so whenever it is not.
const PAUSE_MS = 2000;
const SLOW_MS = 3000;
const GIVE_UP_MS = 20000;
const live = document.getElementById("live");
const stale = document.getElementById("stale");
const [staleText, showChanges] = stale.children;
let freshAt = new Date();
let timer = null;

function say(text, hasChanges = false) {
  stale.hidden = !text;
  stale.className = hasChanges ? "" : "bad";
  if (staleText.textContent !== text) staleText.textContent = text;
  showChanges.hidden = !hasChanges;
}

function sayStale(reason) {
  say(`Not up to date since ${freshAt.toLocaleTimeString()}. ${reason}`);
}

// Changes only what differs, so that focus, a selection and the pointer stay where they are.
function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  // A control that does something else must be a new element, or a click could land on it unseen.
  const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? node.action ?? ""}`;
  const spare = Map.groupBy(old.childNodes, identity);
  const wanted = [...fresh.childNodes].map((node) => {
    const twin = spare.get(identity(node))?.shift();
    if (twin) patch(twin, node);
    return twin ?? node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  wanted.forEach((node, n) => {
    if (old.childNodes[n] !== node) old.insertBefore(node, old.childNodes[n] ?? null);
  });
}

// In a list whose buttons act at once, rows never move unless that is asked for.
function show(fresh, mayMove) {
  const rowsOf = (part) => [...part.querySelectorAll("tr[data-key]")];
  const [before, after] = [live, fresh].map((part) => rowsOf(part).map((row) => row.dataset.key));
  if (mayMove || !("steady" in live.dataset) || !before.length || `${before}` === `${after}`) {
    patch(live, fresh);
    freshAt = new Date();
    return say("");
  }
  for (const row of rowsOf(live)) row.inert = !after.includes(row.dataset.key);
  say(`This list has changed since ${freshAt.toLocaleTimeString()}.`, true);
}

async function refresh(mayMove = false) {
  clearTimeout(timer);
  const slow = setTimeout(sayStale, SLOW_MS, "The dashboard is not answering.");
  try {
    const response = await fetch(location.href, {
      headers: { "X-Refresh": "1" },
      signal: AbortSignal.timeout(GIVE_UP_MS),
    });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const [fresh, problem] = ["live", "problem"].map((id) => page.getElementById(id));
    const wasProblem = live.querySelector("#problem");
    const isSignedOut = [401, 403].includes(response.status) || response.redirected;
    if (isSignedOut || (wasProblem && response.ok)) {
      live.replaceChildren();
      location.reload();
    } else if (fresh && (response.ok || wasProblem)) show(fresh, mayMove);
    else sayStale(problem?.textContent ?? `The server answered with ${response.status}.`);
  } catch {
    sayStale("The dashboard is not answering.");
  } finally {
    clearTimeout(slow);
    schedule();
  }
}

function schedule() {
  clearTimeout(timer);
  if (!document.hidden && !live.querySelector("[data-frozen]")) timer = setTimeout(refresh, PAUSE_MS);
}

if (live) {
  showChanges.addEventListener("click", () => refresh(true));
  document.addEventListener("visibilitychange", () => {
    if (!document.hidden && !live.querySelector("[data-frozen]")) refresh();
  });
  schedule();
}
