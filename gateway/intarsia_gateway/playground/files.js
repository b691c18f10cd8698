// The bytes of attached files, by id. IndexedDB has a copy of each, so that they outlive a reload.
// A closed tab cannot remove its copies, so they are encrypted with a key that goes when the tab does.

const KEPT_MS = 7 * 24 * 3600 * 1000; // then a later tab frees their room
const KEY = "intarsia-playground-file-key";

const blobs = new Map();
let database;
let keeping = Promise.resolve();

export const blobOf = ({ id }) => blobs.get(id);

export function addBlob(id, blob) {
  blobs.set(id, blob);
}

export function dataUrlOf(attachment) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${attachment.label} could not be read. Attach it again.`));
    reader.readAsDataURL(blobOf(attachment));
  });
}

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function inStore(work) {
  database ??= resultOf(
    Object.assign(indexedDB.open("intarsia-playground", 1), {
      onupgradeneeded: ({ target }) => target.result.createObjectStore("files", { keyPath: "id" }),
    }),
  );
  const transaction = (await database).transaction("files", "readwrite");
  const ended = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const [result] = await Promise.all([work(transaction.objectStore("files")), ended]);
  return result;
}

const randomBytes = (count) => crypto.getRandomValues(new Uint8Array(count));

async function cipher(way, iv, blob) {
  sessionStorage[KEY] ??= randomBytes(32).join();
  const key = await crypto.subtle.importKey("raw", Uint8Array.from(sessionStorage[KEY].split(",")), "AES-GCM", false, [way]);
  return new Blob([await crypto.subtle[way]({ name: "AES-GCM", iv }, key, await blob.arrayBuffer())], { type: blob.type });
}

// Browsers offer no encryption to a page that comes from another machine over plain http.
async function recordOf(id, blob) {
  const iv = isSecureContext ? randomBytes(12) : null;
  return { id, iv, blob: iv ? await cipher("encrypt", iv, blob) : blob, keptAt: Date.now() };
}

export async function restoreFiles(ids) {
  const records = await inStore(async (store) => {
    const all = await resultOf(store.getAll());
    for (const { id, keptAt } of all) if (!ids.has(id) && Date.now() - keptAt > KEPT_MS) store.delete(id);
    return all.filter(({ id }) => ids.has(id));
  });
  for (const { id, iv, blob } of records) blobs.set(id, iv ? await cipher("decrypt", iv, blob) : blob);
}

// Stores the files of `ids`, and forgets this tab's others.
export async function keepFiles(ids) {
  if (!blobs.size) return;
  const unused = [...blobs.keys()].filter((id) => !ids.has(id));
  for (const id of unused) blobs.delete(id);
  async function keep() {
    const stored = await inStore((store) => {
      for (const id of unused) store.delete(id);
      return resultOf(store.getAllKeys());
    });
    for (const [id, blob] of blobs) {
      if (stored.includes(id)) continue;
      const record = await recordOf(id, blob);
      await inStore((store) => store.put(record));
    }
  }
  await (keeping = keeping.then(keep, keep)); // in turn, or each key press would encrypt a large file again
}
