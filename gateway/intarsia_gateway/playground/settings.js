// The settings of the next request.

import { chosenModel, gateway } from "./connection.js";
import { $, setValue } from "./dom.js";
import { changed, notify, onChange, state } from "./state.js";

const EXAMPLE_SCHEMA = `{
  "type": "object",
  "properties": {
    "subject": {"type": "string", "maxLength": 40},
    "outdoors": {"type": "boolean"}
  },
  "required": ["subject", "outdoors"],
  "additionalProperties": false
}`;

const fields = $("settings").elements;

// Only a narrow screen ever hides them.
export function showSettings(isShown) {
  $("toggle-settings").ariaExpanded = String(isShown);
}

function problem() {
  if (!fields.temperature.validity.valid) return [fields.temperature, "Temperature is a number from 0 to 2."];
  if (!fields.maxTokens.validity.valid) return [fields.maxTokens, "Max tokens is a whole number, 1 or more."];
  try {
    JSON.parse(state.settings.schema.trim() || "{}");
    return [];
  } catch (error) {
    return [fields.schema, `The schema is not valid JSON: ${error.message}`];
  }
}

// Whether a request can be made. If not, it shows the field at fault.
export function checkSettings() {
  const [field, message] = problem();
  showSettings(Boolean(field));
  if (!field) return true;
  const { value } = field;
  notify(message, () => field.value === value && problem()[0] === field);
  field.focus();
  return false;
}

function set(name, value) {
  state.settings[name] = value;
  changed();
}

function updateModels() {
  const ids = gateway.models.map(({ id }) => id);
  if (String(ids) !== String([...$("model").options].map(({ value }) => value))) {
    const short = (id) => id.split("/").pop();
    const areDistinct = new Set(ids.map(short)).size === ids.length;
    $("model").replaceChildren(...ids.map((id) => new Option(areDistinct ? short(id) : id, id)));
  }
  $("model").hidden = !ids.length;
  setValue($("model"), chosenModel()?.id ?? "");
}

export function startSettings() {
  $("settings").oninput = ({ target }) => set(target.name, target.value);
  $("settings").onsubmit = (event) => event.preventDefault();
  $("model").oninput = () => set("model", $("model").value);
  $("toggle-settings").onclick = () => showSettings($("toggle-settings").ariaExpanded !== "true");
  $("example-schema").onclick = () => {
    set("schema", EXAMPLE_SCHEMA);
    fields.schema.focus();
  };
  onChange(() => {
    const { model, ...others } = state.settings;
    for (const [name, value] of Object.entries(others)) setValue(fields[name], value);
    updateModels();
    $("thinking").hidden = !chosenModel()?.thinks;
    $("example-schema").hidden = Boolean(others.schema.trim());
    // On a narrow screen, a dot says that the hidden settings add something to the request.
    $("toggle-settings").classList.toggle("in-use", Boolean(others.system.trim() || others.schema.trim()));
  });
}
