// HTML from the kernel, which has escaped users' text. Its buttons and inputs report back.

function render({ model, el }) {
  function show() {
    const { action, value } = el.contains(document.activeElement) ? document.activeElement.dataset : {};
    el.innerHTML = model.get("value");
    // Someone who uses the keyboard keeps their place.
    const same = ({ dataset }) => dataset.action === action && dataset.value === value;
    [...el.querySelectorAll("[data-action]")].find(same)?.focus({ preventScroll: true });
  }
  el.onclick = (event) => {
    const { action, value = "" } = event.target.closest("button")?.dataset ?? {};
    if (action) model.send({ action, value, shift: event.shiftKey });
  };
  el.onchange = ({ target }) => model.send({ action: target.dataset.action, value: target.value });
  // JupyterLab takes a press with Shift to select cells, and keys for its own commands.
  el.onmousedown = (event) => event.shiftKey && event.stopPropagation();
  el.dataset.lmSuppressShortcuts = "true";
  model.on("change:value", show);
  show();
}

export default { render };
