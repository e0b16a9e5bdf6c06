// Turns what the user does into actions. A control names its field in data-set, and a button its action in data-do.
vlmcount.start = (element) => {
  const TYPING_DEBOUNCE_MS = 450;
  const IDLE_DEBOUNCE_MS = 700;
  const MAX_FILES = 20;

  const root = element.querySelector(".vlmcount");
  const display = vlmcount.display(root);
  let typing = null; // the box that is being typed in, with whether its text is still unsent
  let typingTimer = null;
  let idleTimer = null;

  vlmcount.isBeingTyped = (control) => typing?.box === control;
  vlmcount.hasUnsentText = () => Boolean(typing?.unsent);

  // `source` is the element that caused the action. Its message appears in the nearest place.
  function send(source, action) {
    root.setAttribute("data-pending", action.files ? "files" : "");
    vlmcount.connection.send({ place: source?.closest("[data-place]")?.dataset.place, ...action });
    clearTimeout(idleTimer);
    idleTimer = setTimeout(() => vlmcount.connection.send({ name: "rest" }), IDLE_DEBOUNCE_MS);
  }

  function sendValue(control) {
    let value = control.type === "checkbox" ? control.checked : control.value;
    if (control.validity.badInput) value = "not a number";
    send(control, { name: "set", field: control.dataset.set, value });
  }

  function sendTyped() {
    clearTimeout(typingTimer);
    if (typing?.unsent) sendValue(typing.box);
    if (typing) typing.unsent = false;
  }

  function endTyping() {
    sendTyped();
    typing = null;
  }

  // Send typed text first, so that an action always applies to the case that the user sees.
  function dispatchAction(source, action) {
    endTyping();
    send(source, action);
  }

  function openFiles(source, name, files) {
    if (files.length) dispatchAction(source, { name, files: [...files].slice(0, MAX_FILES) });
  }

  root.addEventListener("input", ({ target }) => {
    if (!target.dataset.set) return;
    if (typing?.box !== target) endTyping();
    if (!["text", "number", "textarea"].includes(target.type)) return sendValue(target);
    typing = { box: target, unsent: true };
    root.setAttribute("data-pending", "");
    clearTimeout(typingTimer);
    typingTimer = setTimeout(sendTyped, TYPING_DEBOUNCE_MS);
  });
  root.addEventListener("focusout", ({ target }) => typing?.box === target && endTyping());
  addEventListener("pagehide", endTyping); // so that the connection saves it
  root.addEventListener("toggle", display.drawCharts, true);

  root.addEventListener("change", ({ target }) => {
    if (target.type !== "file") return;
    openFiles(target, target.dataset.opens, target.files);
    target.value = ""; // so that the same file can be chosen again
  });

  root.addEventListener("toggle-head", ({ target, detail }) => dispatchAction(target, { name: "switch_head", value: detail }));

  const clamp = (fraction) => Math.min(Math.max(fraction, 0), 1);

  // A clickable image names its action in data-clicks.
  function clickImage(frame, position) {
    dispatchAction(frame, { name: frame.dataset.clicks, field: frame.dataset.field, value: position });
  }

  root.addEventListener("click", (event) => {
    const row = event.target.closest(".clickable tr");
    const button = event.target.closest("[data-do]") ?? row?.querySelector("[data-do]");
    const preview = event.target.closest("[data-clicks] .picture");
    // A double-click acts once. Its second click would undo the first, or land on whatever was drawn there meanwhile.
    if (event.detail > 1 && !event.target.closest("#undo, #redo")) return;
    if (event.target.closest("[data-choose]")) {
      event.target.closest("[data-choose]").nextElementSibling.click();
    } else if (button && !button.disabled) {
      dispatchAction(button, { name: button.dataset.do, field: button.dataset.field, value: button.dataset.value });
    } else if (preview) {
      const box = preview.getBoundingClientRect();
      const point = [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height];
      clickImage(preview.closest("[data-clicks]"), point.map(clamp));
    }
  });

  // On the image, the arrow keys move a cursor and Enter clicks there.
  const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
  let cursor = [0.5, 0.5];

  function handleImageKey(event) {
    if (event.key === "Enter") {
      clickImage(event.target, cursor);
    } else {
      cursor = cursor.map((fraction, axis) => clamp(fraction + ARROWS[event.key][axis] / 32));
      root.style.setProperty("--cursor-x", `${cursor[0] * 100}%`);
      root.style.setProperty("--cursor-y", `${cursor[1] * 100}%`);
    }
  }

  // A row or grid of buttons is one stop for Tab, and the arrow keys move within it.
  function handleGroupKey(event, group) {
    const buttons = [...group.querySelectorAll("button")];
    const [dx, dy] = ARROWS[event.key];
    const step = dx + dy * Number(group.dataset.arrows || 1);
    buttons[buttons.indexOf(event.target) + step]?.focus();
  }

  // The button of the run bar that a key stands for. In a box, Ctrl+Z is the browser's own.
  function getShortcut(event) {
    if (!event.ctrlKey && !event.metaKey) return null;
    if (event.key === "Enter") return "run";
    if (event.key.toLowerCase() !== "z" || event.target.matches?.("textarea, [type=text], [type=number]")) return null;
    return event.shiftKey ? "redo" : "undo";
  }

  document.addEventListener("keydown", (event) => {
    const group = event.target.closest?.("[data-arrows]");
    const shortcut = getShortcut(event);
    if (shortcut) {
      if (!document.getElementById(shortcut)?.offsetParent) return;
      dispatchAction(document.getElementById(shortcut), { name: shortcut });
    } else if (event.target.dataset?.enter && event.key === "Enter") {
      if (!event.repeat) document.getElementById(event.target.dataset.enter).click();
    } else if (event.target.dataset?.clicks && (event.key === "Enter" || event.key in ARROWS)) {
      handleImageKey(event);
    } else if (group && event.key in ARROWS) {
      handleGroupKey(event, group);
    } else {
      return;
    }
    event.preventDefault();
  });

  // Files dropped or pasted anywhere are opened by file type. A drop on a file button acts as that button.
  function handleFileTransfer(event, transfer) {
    const isPastedText = event.type === "paste" && event.target.matches?.("input, textarea") && transfer.types.includes("text/plain");
    if (!transfer?.files.length || isPastedText) return;
    event.preventDefault();
    const input = event.type === "drop" && event.target.closest?.("[data-choose]")?.nextElementSibling;
    openFiles(input || null, input?.dataset?.opens ?? "open_files", transfer.files);
  }
  document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  document.addEventListener("drop", (event) => handleFileTransfer(event, event.dataTransfer));
  document.addEventListener("paste", (event) => handleFileTransfer(event, event.clipboardData));

  // Hovering over a heatmap names the cell's raw value.
  root.addEventListener("mousemove", (event) => {
    const heat = event.target.closest(".picture")?.querySelector(".heat");
    if (!heat?.dataset.values) return;
    const grid = JSON.parse(heat.dataset.values);
    const box = heat.getBoundingClientRect();
    const row = Math.floor(((event.clientY - box.top) / box.height) * grid.length);
    const column = Math.floor(((event.clientX - box.left) / box.width) * grid[0].length);
    heat.parentElement.title = `row ${row}, column ${column}: ${grid[row]?.[column]?.toLocaleString("en", { maximumSignificantDigits: 3 })}`;
  });

  // The browser alone knows which sections are open, so it restores them after a reload.
  let sectionsToOpen = [];
  vlmcount.connection.start({
    ...display,
    listOpenSections: () => [...sectionsToOpen, ...Array.from(root.querySelectorAll("details[open][id]"), (panel) => panel.id)],
    openSectionsOnRender: (ids) => (sectionsToOpen = ids),
    show(reply, actions) {
      display.show(reply, actions);
      for (const id of sectionsToOpen) document.getElementById(id)?.setAttribute("open", "");
      sectionsToOpen = [];
    },
  });
};
