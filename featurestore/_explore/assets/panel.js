// HTML from the kernel, which has escaped users' text. Its buttons and inputs report back.

function render({ model, el }) {
  let typing = 0;
  function show() {
    const used = el.contains(document.activeElement) ? document.activeElement : null;
    el.innerHTML = model.get("value");
    // Someone who uses the keyboard keeps their place, and what they have typed meanwhile.
    const same = ({ dataset: { action, value } }) =>
      action === used?.dataset.action && value === used.dataset.value;
    const next = [...el.querySelectorAll("[data-action]")].find(same);
    next?.focus({ preventScroll: true });
    if (next?.type === "search") {
      next.value = used.value;
      next.setSelectionRange(used.selectionStart, used.selectionEnd);
    }
  }
  el.onclick = (event) => {
    const { action, value = "" } = event.target.closest("button")?.dataset ?? {};
    if (action) model.send({ action, value, shift: event.shiftKey });
  };
  el.oninput = el.onchange = ({ type, target, isComposing }) => {
    // A search follows the typing, and a slider reports when it is let go.
    if (isComposing || (type === "input") !== (target.type === "search")) return;
    const content = { action: target.dataset.action, value: target.value };
    clearTimeout(typing);
    typing = setTimeout(() => model.send(content), type === "input" ? 200 : 0);
  };
  el.addEventListener("compositionend", ({ target }) => el.oninput({ type: "input", target }));
  // JupyterLab takes a press with Shift to select cells, and keys for its own commands.
  el.addEventListener("mousedown", (event) => event.shiftKey && event.stopPropagation());
  el.onkeydown = el.onkeypress = (event) => event.stopPropagation();
  el.dataset.lmSuppressShortcuts = "true";
  model.on("change:value", show);
  show();
}

export default { render };
