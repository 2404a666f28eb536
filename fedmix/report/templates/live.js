// The coordinator renders the page. This only swaps in its newest version.
async function refresh() {
  const gone = document.getElementById("gone");
  try {
    const response = await fetch(location.origin + location.pathname);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    document.querySelector("main").replaceChildren(...page.querySelector("main").childNodes);
    gone.hidden = true;
  } catch {
    gone.hidden = false;
  }
  setTimeout(refresh, 1000);
}
setTimeout(refresh, 1000);
