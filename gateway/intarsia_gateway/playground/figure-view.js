// The picture or page that stands beside an answer, with the answer's boxes on it.

import { enlarge } from "./attachment-view.js";
import { boxesOf, isSeenWhole, namesBoxes, scaled } from "./boxes.js";
import { element, partsOf, setText } from "./dom.js";
import { firstPage, watchPreview } from "./previews.js";
import { attachmentsOf } from "./request.js";

const COLOURS = 6;

function drawBoxes(boxes) {
  const labels = [...new Set(boxes.map(({ label }) => label))];
  return boxes.map(({ corners: [left, top, right, bottom], label, node }) => {
    const box = element("span", `box colour-${labels.indexOf(label) % COLOURS}`, label ? element("span", "", label) : "");
    box.style.inset = [top, 1 - right, 1 - bottom, left].map((share) => `${100 * Math.max(share, 0)}%`).join(" ");
    box.classList.toggle("at-top", top < 0.08);
    // Pointing at a paragraph marks its place on the page, and the other way round.
    for (const end of node ? [box, node] : []) {
      end.onpointerenter = end.onpointerleave = ({ type }) =>
        [box, node].forEach((each) => each.classList.toggle("marked", type === "pointerenter"));
    }
    return box;
  });
}

// `turns` ends with the answer's own. `update` takes the boxes of DocTags, and returns why boxes are left out.
export function figureView(node, turns, onLoad) {
  const part = partsOf(node);
  const { answer, attachments } = turns.at(-1);
  // A box says nothing of which picture it is on, so the model must have seen only one.
  const only = answer.seen.length === 1 && attachmentsOf(turns).find(({ id }) => id === answer.seen[0]);
  const attachment = only || (attachments.length === 1 && attachments[0]);
  let preview = {};
  let drawn;

  const checkPreview = attachment && watchPreview(attachment, (found) => {
    preview = found;
    if (found.width) Object.assign(part.picture, { src: found.url, alt: `${attachment.label}, beside the answer` });
    onLoad();
  });
  part.frame.onclick = () => enlarge(element("div", `frame ${node.className}`, ...part.frame.cloneNode(true).children));

  return function update(tagBoxes) {
    if (checkPreview) checkPreview();
    const isPage = attachment?.kind === "pdf";
    const isOnePicture = Boolean(preview.width) && (!isPage || firstPage(attachment, preview.pageCount).isAlone);
    const canPlace = only && isOnePicture && isSeenWhole(preview);
    const boxes = !canPlace ? [] : tagBoxes.length ? scaled(tagBoxes, [1, 1]) : boxesOf(answer, preview);
    const isOwnPage = isOnePicture && attachments.includes(attachment) && (isPage || tagBoxes.length > 0);
    node.hidden = !answer.content || !(boxes.length || isOwnPage);
    node.classList.toggle("page", tagBoxes.length > 0);
    setText(part.title, isPage && isOnePicture ? `${attachment.label}, page ${firstPage(attachment).number}` : "");
    const now = tagBoxes.length && boxes.length ? tagBoxes : JSON.stringify(boxes);
    if (now !== drawn) part.boxes.replaceChildren(...drawBoxes(boxes));
    drawn = now;

    if (boxes.length || !answer.job || !answer.seen.length || !(tagBoxes.length || namesBoxes(answer.content))) return "";
    if (answer.seen.length > 1 || (preview.width && !isOnePicture)) return "Boxes are drawn only when the chat has one picture or page.";
    return "The boxes are not drawn, since their place on the picture is not certain.";
  };
}
