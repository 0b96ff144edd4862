// The settings form. Nothing in it is stored, so the API key lasts only as long as the page.

const form = document.getElementById("settings");
const toggle = document.getElementById("show-settings");
const fields = form.elements;

const NUMBERS = ["max_tokens", "temperature", "top_p", "repetition_penalty", "seed"];
const MOST_ALTERNATIVES = 5;
let alternatives = 0;

/** Fits the form to the server's `/info` and `/v1/models`. */
export function adaptSettings(info, models) {
  alternatives = Math.min(MOST_ALTERNATIVES, info.max_top_n_tokens);
  const halfOfContext = Math.ceil(info.max_total_tokens / 2);
  fields.max_tokens.defaultValue = Math.min(fields.max_tokens.defaultValue, halfOfContext);
  fields.model.replaceChildren(...models.map(({ id }) => new Option(id, id)));
  document.getElementById("model-field").hidden = models.length < 2;
}

/** Returns null, and points out the field, if one is not valid. */
export function readSettings() {
  if (!form.checkValidity()) {
    expand(true);
    form.reportValidity();
    return null;
  }
  const given = NUMBERS.filter((name) => fields[name].value !== "");
  const parameters = Object.fromEntries(given.map((name) => [name, fields[name].valueAsNumber]));
  const stops = fields.stop.value.split("\n").filter(Boolean);
  if (stops.length > 0) parameters.stop = stops.map((stop) => stop.replaceAll("\\n", "\n"));
  if (fields.model.length > 1) parameters.model = fields.model.value;
  return {
    parameters,
    system: fields.system.value,
    key: fields.key.value.trim(),
    alternatives: fields.probabilities.checked ? alternatives : null,
  };
}

export function askForKey() {
  expand(true);
  fields.key.focus();
}

/** On a narrow screen the form is folded away. */
export function expand(isExpanded) {
  toggle.setAttribute("aria-expanded", isExpanded);
}

function showSliderValues() {
  for (const slider of form.querySelectorAll("[type=range]")) {
    slider.previousElementSibling.textContent = slider.valueAsNumber.toFixed(2);
  }
}

toggle.addEventListener("click", () => expand(toggle.getAttribute("aria-expanded") !== "true"));
form.addEventListener("input", showSliderValues);
showSliderValues();
