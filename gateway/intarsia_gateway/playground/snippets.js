// A request as a program. A file from disk is read by its name, and the API key from a variable.

const quoteShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function asCurl(request, { baseUrl, files, needsKey }) {
  // The here-document expands variables, so everything else that the shell would expand is escaped.
  let body = JSON.stringify(request, null, 2).replace(/[\\$`]/g, "\\$&");
  const reads = files.map(({ name, url }, index) => {
    body = body.replaceAll(`"${url}"`, () => `"${url.slice(0, url.indexOf(","))},$FILE${index + 1}"`);
    return `FILE${index + 1}=$(base64 < ${quoteShell(name)} | tr -d '\\n')\n`;
  });
  const key = needsKey ? '  -H "Authorization: Bearer $INTARSIA_API_KEY" \\\n' : "";
  return `${reads.join("")}curl ${quoteShell(`${baseUrl}/chat/completions`)} \\
${key}  -H 'Content-Type: application/json' \\
  --data-binary @- <<JSON
${body}
JSON
`;
}

function literal(value, files, indent) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  const file = files.find(({ url }) => url === value);
  if (file) return `data_url(${JSON.stringify(file.name)})`;
  if (typeof value !== "object") return JSON.stringify(value);
  const inner = `${indent}    `;
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const items = Object.entries(value).map(
    ([key, item]) => (open === "{" ? `${JSON.stringify(key)}: ` : "") + literal(item, files, inner),
  );
  const oneLine = open + items.join(", ") + close;
  if (!oneLine.includes("\n") && indent.length + oneLine.length < 90) return oneLine;
  return `${open}\n${items.map((item) => `${inner}${item},\n`).join("")}${indent}${close}`;
}

const DATA_URL = `
def data_url(path):
    with open(path, "rb") as file:
        return "data:application/octet-stream;base64," + base64.b64encode(file.read()).decode()

`;

export function asPython(request, { baseUrl, files, needsKey }) {
  const imports = (files.length ? "import base64\n" : "") + (needsKey ? "import os\n" : "");
  const fields = Object.entries(request).map(([name, value]) => `    ${name}=${literal(value, files, "    ")},\n`);
  const key = needsKey ? 'os.environ["INTARSIA_API_KEY"]' : '"unused"';
  return `${imports && `${imports}\n`}from openai import OpenAI

${files.length ? `${DATA_URL}\n` : ""}client = OpenAI(base_url=${JSON.stringify(baseUrl)}, api_key=${key})
completion = client.chat.completions.create(
${fields.join("")})
print(completion.choices[0].message.content)
`;
}

export async function copyText(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page served over plain HTTP from another machine has no clipboard API.
  const focused = document.activeElement;
  const field = document.body.appendChild(Object.assign(document.createElement("textarea"), { value: text }));
  field.select();
  document.execCommand("copy");
  field.remove();
  focused.focus();
}
