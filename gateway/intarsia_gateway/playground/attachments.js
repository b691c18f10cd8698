// An attachment is { name, url, onDisk }. `url` is a data URL or a link.

export function fromFile(file, onDisk) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, url: reader.result, onDisk });
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
}

export function fromLink(text) {
  const url = text.trim();
  if (!/^(https?:\/\/|data:)\S+$/i.test(url)) throw new Error("A link starts with http:// or https://.");
  return { name: url.startsWith("data:") ? "Inline image" : url, url, onDisk: false };
}

export function asPart({ url }, detail) {
  return { type: "image_url", image_url: { url, detail } };
}

export function render(attachment, onRemove) {
  const item = document.getElementById("attachment").content.firstElementChild.cloneNode(true);
  const [image, label, remove] = item.children;
  const inline = attachment.url.startsWith("data:");
  label.querySelector("span").textContent = item.title = image.alt = attachment.name;
  label.querySelector("use").setAttribute("href", inline ? "#i-file" : "#i-link");
  // A link is not previewed, as the page loads nothing from outside; nor is what the browser cannot draw.
  image.hidden = true;
  image.onload = () => ([image.hidden, label.hidden] = [false, true]);
  if (attachment.url.startsWith("data:image/")) image.src = attachment.url;
  remove.ariaLabel = `Remove ${attachment.name}`;
  remove.onclick = onRemove;
  if (!onRemove) remove.remove();
  return item;
}
