// Labelled controls. Each has an `element`, and `show(value)`; `change` hears of a value that the user has settled on.

function field(label, ...children) {
  return html("div", { class: "wb-field" }, html("span", {}, label), children);
}

// The handlers of a box to type in. JupyterLab keeps Enter from making a change event.
function onEntry(handle) {
  return { onchange: handle, onkeydown: (event) => event.key === "Enter" && (event.target.blur(), event.target.focus()) };
}

// `choices` are pairs of a text and a value.
function menuField(label, choices, change) {
  const option = ([text, value]) => html("option", { value: JSON.stringify(value) }, text);
  const select = html("select", { "aria-label": label, onchange: () => change(JSON.parse(select.value)) }, choices.map(option));
  const show = (value) => {
    if (![...select.options].some((each) => each.value === JSON.stringify(value))) select.append(option([`${value}`, value]));
    select.value = JSON.stringify(value);
  };
  return { element: field(label, select), show };
}

function switchField(label, change) {
  const box = html("input", { type: "checkbox", "aria-label": label, onchange: () => change(box.checked) });
  return { element: html("label", {}, box, label), box, show: (value) => (box.checked = value) };
}

// A slider with a box to type in. `read` gives NaN for what it does not understand, and `hint` then says what it takes.
function sliderField(label, { max, step, write, read, hint }, change) {
  let shown;
  const show = (value) => {
    slider.value = shown = value;
    box.value = write(value);
    mark();
  };
  // While it shows another value than the settled one, the results are dimmed.
  const mark = () => box.classList.toggle("wb-unsettled", box.value !== write(shown));
  const slider = html("input", {
    type: "range", min: 0, max, step, "aria-label": label,
    oninput: () => ((box.value = write(slider.valueAsNumber)), mark()),
    onchange: () => ((problem.textContent = ""), change(slider.valueAsNumber)),
  });
  const typed = () => {
    const value = read(box.value.trim());
    problem.textContent = value >= 0 && value <= max ? "" : hint;
    if (problem.textContent || value === shown) show(shown);
    else change(value);
  };
  const box = html("input", { type: "text", class: "wb-readout", inputmode: "decimal", "aria-label": `${label}, typed`, oninput: mark, ...onEntry(typed) });
  const problem = html("span", { role: "alert", class: "wb-problem" });
  return { element: field(label, slider, box, problem), show };
}

// "30%", "30" and "0.3" are all the same.
function shareField(label, change) {
  const read = (text) => {
    const [, digits, percent] = /^(\d*[.,]?\d+)\s*(%?)$/.exec(text) ?? [];
    const number = Number(digits?.replace(",", "."));
    return percent || number >= 1 ? Number(`${number}e-2`) : number;
  };
  const write = (share) => `${Number((100 * share).toPrecision(6))}%`;
  return sliderField(label, { max: 1, step: 0.01, write, read, hint: "Type a share from 0% to 100%." }, change);
}

function countField(label, max, change) {
  const read = (text) => (/^\d+$/.test(text) ? Number(text) : NaN);
  return sliderField(label, { max, step: 1, write: String, read, hint: `Type a whole number from 0 to ${max}.` }, change);
}
