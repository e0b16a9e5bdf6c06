vlmcount.decodeBase64 = (base64) => Uint8Array.from(atob(base64), (c) => c.charCodeAt(0));

// Renders the server's responses. Users' and models' text arrives escaped, or goes through `value` or `textContent`.
vlmcount.display = (() => {
  const getById = (id) => document.getElementById(id);
  let plotly = null;

  // Make every control show the server's value, unless the user's own change is still pending.
  function showValues(root) {
    for (const control of root.querySelectorAll("[data-set]")) {
      if (vlmcount.connection.isPending(control.dataset.set) || vlmcount.isBeingTyped(control)) continue;
      if (control.type === "radio" || control.type === "checkbox") {
        control.checked = control.defaultChecked;
        continue;
      }
      const serverValue = control.tagName === "SELECT" ? control.querySelector("[selected]")?.value : control.defaultValue;
      if (control.value !== serverValue) control.value = serverValue ?? "";
    }
  }

  // Plotly is large, so it loads when the first chart is shown.
  function loadPlotly() {
    plotly ??= new Promise((resolve) => {
      const script = document.createElement("script");
      script.src = vlmcount.connection.resolveUrl("vlmcount/plotly.js");
      script.onload = resolve;
      script.onerror = () => (plotly = null);
      document.head.append(script);
    });
    return plotly;
  }

  // A chart follows its box, which also changes while the window does not, as on Enlarge.
  const resizeObserver = new ResizeObserver((entries) => {
    for (const { target } of entries) {
      if (!target.isConnected) resizeObserver.unobserve(target);
      else if (target.offsetParent && target.dataset.figure) Plotly.Plots.resize(target).catch(() => {}); // hidden since
    }
  });

  async function drawCharts(root) {
    const findOutdatedCharts = () =>
      [...root.querySelectorAll("[data-figure]")].filter((chart) => chart.offsetParent && chart.drawn !== chart.dataset.figure);
    if (!findOutdatedCharts().length) return;
    await loadPlotly();
    for (const chart of findOutdatedCharts()) {
      chart.drawn = chart.dataset.figure;
      const { data, layout } = JSON.parse(chart.drawn);
      chart.style.height = `${layout.height}px`; // a resize forgets the layout's height, and takes the box's
      // With no toolbar there is no way to undo a zoom, and on a phone a drag must scroll the page.
      Plotly.react(chart, data, { ...layout, dragmode: false }, { displayModeBar: false });
      resizeObserver.observe(chart);
    }
  }

  function downloadFile({ file, base64 }) {
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([vlmcount.decodeBase64(base64)]));
    link.download = file;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60000);
  }

  // The clipboard API needs https, which a classroom's server seldom has, so the text is shown and selected too.
  function copyText(text) {
    const box = document.createElement("textarea");
    box.value = text;
    box.readOnly = true;
    box.rows = Math.min(text.split("\n").length + 1, 8);
    box.setAttribute("aria-label", "Copied text");
    const note = document.createElement("p");
    note.className = "hint";
    getById("copied").replaceChildren(note, box);
    box.select();
    getById("copied").scrollIntoView({ block: "nearest" });
    const copying = navigator.clipboard?.writeText(text) ?? Promise.reject();
    copying
      .then(() => true, () => document.execCommand("copy"))
      .then((copied) => (note.textContent = copied ? "Copied:" : "Copy this:"));
  }

  // A Space's frame would grow to its content, and then whatever is fixed to the window lies far off the screen. With
  // this attribute, Gradio fits the frame to the screen instead, and frame.css has the page scroll inside it.
  const isFramed = window !== top;
  document.documentElement.toggleAttribute("data-gradio-cover", isFramed);

  // On a Space, people share the Hub's address, which forwards its query to the frame.
  function getPageUrl() {
    const space = isFramed && gradio_config.space_id;
    return space ? `https://huggingface.co/spaces/${space}` : location.origin + location.pathname;
  }

  // The result is at the top: beside the controls on a wide screen, and above them on a phone.
  function reveal(id) {
    if (id === "top" || id === "result") (isFramed ? document.querySelector("gradio-app") : window).scrollTo(0, 0);
    else getById(id)?.scrollIntoView({ block: id === "steps" ? "start" : "nearest" });
  }
  document.addEventListener("click", ({ target }) => target.dataset?.reveals && reveal(target.dataset.reveals));

  function applyEffect(effect) {
    if (effect.file) downloadFile(effect);
    if (effect.text) copyText(effect.text);
    if (effect.query) copyText(`${getPageUrl()}?${effect.query}`);
    if (effect.reveal) reveal(effect.reveal);
    if (effect.focus) document.querySelector(effect.focus)?.focus({ preventScroll: true });
  }

  return (root) => ({
    maxUploadBytes: Number(root.dataset.maxUploadBytes),
    drawCharts: () => drawCharts(root),

    show(reply, actions) {
      for (const [name, { html }] of Object.entries(reply.regions)) {
        vlmcount.morph(root.querySelector(`[data-region="${name}"]`), html);
      }
      if (reply.state) {
        for (const panel of root.querySelectorAll("[data-tab]")) panel.hidden = panel.dataset.tab !== reply.state.view.tab;
      }
      // A copied link belongs to the case that it was made from.
      if (actions.some((action) => action.name !== "rest")) getById("copied").replaceChildren();
      showValues(root);
      reply.effects.forEach(applyEffect);
      if (vlmcount.connection.isIdle() && !vlmcount.hasUnsentText()) root.removeAttribute("data-pending");
      requestAnimationFrame(() => setTimeout(drawCharts, 0, root)); // after the count and the maps have been painted
    },

    showConnection(error) {
      const reasons = {
        401: "The lab has restarted and needs your password again. Log in from another tab, and this one goes on.",
        413: "That was too large for the lab, so it was not applied.",
        400: "The lab could not read that, so it was not applied.",
        422: "The lab did not take that. If this goes on, its limits have changed: reload the page.",
        500: "Something went wrong inside the lab, so that was not applied. The server's log has the details.",
      };
      const lost = "The lab cannot be reached. Your case is safe here, and your changes are sent when it is back.";
      getById("connection").textContent = error ? (error.reason ?? reasons[error.status] ?? lost) : "";
    },
  });
})();
