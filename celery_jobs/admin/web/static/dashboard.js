// Keeps the part of the page marked #live fresh, but never moves it under someone's hand.
const PAUSE_MS = 2000;
const live = document.getElementById("live");
const stale = document.getElementById("stale");

function inUse() {
  return (
    document.hidden ||
    !getSelection().isCollapsed ||
    live.querySelector(":focus-visible, a:hover, button:hover, details[open]")
  );
}

async function refresh() {
  try {
    if (inUse()) return;
    const response = await fetch(location.href);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const fresh = page.getElementById("live");
    if (!fresh) throw new Error(response.statusText);
    if (!inUse()) {
      const offsets = [...live.querySelectorAll(".table")].map((table) => table.scrollLeft);
      live.replaceChildren(...fresh.childNodes);
      live.querySelectorAll(".table").forEach((table, n) => (table.scrollLeft = offsets[n] ?? 0));
    }
    stale.textContent = "";
  } catch {
    stale.textContent = "Not up to date";
  } finally {
    setTimeout(refresh, PAUSE_MS);
  }
}

if (live) setTimeout(refresh, PAUSE_MS);
