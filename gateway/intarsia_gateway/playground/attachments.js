// Files and links become attachments of the draft.

import { gateway } from "./connection.js";
import { addBlob } from "./files.js";
import { sizeProblem } from "./request.js";
import { currentDraft, notify, state } from "./state.js";

const VIDEO_NAME = /\.(mp4|m4v|mov|webm|mkv)$/i;
// The first bytes of what the server reads, since a name or a type may be wrong or missing.
const IMAGE_START = /^(\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8[79]a|BM.{13}\0\0\0|II[*+]\0|MM\0[*+]|....ftyp(avi[fs]|he[iv][cxms]|m[is]f1))/s;
const VIDEO_START = /^(....(ftyp(?!crx )|moov|wide|free|skip|mdat)|\x1aE\xdf\xa3)/s;

// Settles once every file that was handed over is in the draft.
export let attaching = Promise.resolve();

// `randomUUID` is missing from a page served over plain HTTP.
const newId = () => `file-${crypto.getRandomValues(new Uint32Array(3)).join("-")}-id`;

// An error names a file by its label, so no two in a chat have the same.
function labelFor(name) {
  const taken = new Set([...state.turns, currentDraft()].flatMap(({ attachments }) => attachments.map(({ label }) => label)));
  let label = name;
  for (let copy = 2; taken.has(label); copy++) label = `${name} (${copy})`;
  return label;
}

function add(fields, blob) {
  const attachment = { id: newId(), label: labelFor(fields.name), pages: "1", frames: "", ...fields };
  if (blob) addBlob(attachment.id, blob);
  currentDraft().attachments.push(attachment);
}

async function addFile(file, onDisk) {
  const read = (blob) => blob.arrayBuffer().catch(() => Promise.reject(new Error("it could not be read")));
  const head = String.fromCharCode(...new Uint8Array(await read(file.slice(0, 1024))));
  const kind = IMAGE_START.test(head) ? "image" : VIDEO_START.test(head) ? "video" : head.includes("%PDF-") && "pdf";
  const problem = sizeProblem({ kind, size: file.size }, gateway.limits);
  if (problem) throw new Error(problem);
  if (!kind) throw new Error("it is not a picture, PDF or video in a format that can be read");
  const bytes = await read(file); // a copy, since the file on disk may change or go
  // Any other type, SVG's above all, could make the browser run the file.
  const type = /^(video\/|image\/(?!svg))[\w.-]+$/.test(file.type) ? file.type : "application/octet-stream";
  add({ kind, name: file.name, size: file.size, onDisk }, new Blob([bytes], { type }));
}

// A file that is refused does not keep the others out.
export function attachFiles(files, onDisk) {
  const given = [...files]; // the browser empties its list after the event
  attaching = attaching.then(async () => {
    const problems = [];
    for (const file of given) {
      await addFile(file, onDisk).catch(({ message }) => problems.push(`${file.name} was not attached: ${message}.`));
    }
    notify(problems.join("\n"));
    return !problems.length;
  });
  return attaching;
}

const kindOfLink = ({ pathname }) => (VIDEO_NAME.test(pathname) ? "video" : /\.pdf$/i.test(pathname) ? "pdf" : "image");

// Whether the link was taken.
export async function attachLink(text) {
  const link = text.trim();
  const blob = /^data:/i.test(link) && (await fetch(link).then((response) => response.blob(), () => null));
  if (blob) return attachFiles([new File([blob], "Inline file", { type: blob.type })], false);
  const isValid = /^https?:\/\//i.test(link) && URL.canParse(link);
  if (isValid) add({ kind: kindOfLink(new URL(link)), name: link, link });
  notify(isValid ? "" : "A link starts with http:// or https://.");
  return isValid;
}
