const PAGE_SIZE = 20;

function tag(name) {
  const made = element("span", { className: "tag" }, name);
  made.dataset.tag = name;
  return made;
}

function choiceTable(sample) {
  const best = Math.max(...sample.choices.map(([, likelihood]) => likelihood ?? -Infinity));
  const rows = sample.choices.map(([text, likelihood], index) => {
    const style = { className: likelihood === best ? "likeliest" : "" };
    const choice = element("span", {}, element("span", style, text));
    if (sample.right.includes(index)) choice.append(" ", tag("right"));
    return [String(index), choice, element("span", style, likelihood?.toFixed(3) ?? "n/a")];
  });
  return table(["", "Choice", "Log-likelihood"], rows);
}

function replyViewer(sample, traces) {
  const shown = element("div", { className: "reply" });
  const show = (index) =>
    shown.replaceChildren(...replySections(sample.replies[index], sample.endings[index], traces[index]));
  show(0);
  if (sample.replies.length === 1) return [shown];
  const picker = element("select", { ariaLabel: "Reply", onchange: () => show(picker.selectedIndex) });
  picker.append(...sample.replies.map((_, index) => new Option(`Reply ${index + 1} of ${sample.replies.length}`)));
  return [section("Sample", picker), shown];
}

async function sampleBody(row, sample) {
  const prompt = element("pre", {}, sample.prompt);
  requestAnimationFrame(() => (prompt.scrollTop = prompt.scrollHeight)); // The question follows the examples.
  const traces = sample.choices ? [] : (await unpack(`traces-${row.part}`))[row.place];
  return element(
    "div",
    {},
    section("Prompt", prompt),
    ...(sample.choices ? [section("Choices, the likeliest in bold", choiceTable(sample))] : replyViewer(sample, traces)),
    ...sample.sections.map(([title, text]) => textSection(title, text)),
  );
}

async function sampleEntry(row) {
  const sample = (await unpack(`samples-${row.part}`))[row.place];
  const summary = element(
    "summary",
    {},
    element("span", { className: "note" }, `${row.task} ${row.docId}`),
    element("span", { className: "question" }, sample.question),
    ...row.tags.map(tag),
  );
  const entry = element("details", { className: "sample" }, summary);
  entry.addEventListener("toggle", async () => entry.append(await sampleBody(row, sample)), { once: true });
  return entry;
}

async function containing(rows, words) {
  const parts = [...new Set(rows.map((row) => row.part))];
  const samples = new Map(await Promise.all(parts.map(async (part) => [part, await unpack(`samples-${part}`)])));
  return rows.filter((row) => {
    const { prompt, replies = [], choices = [], sections } = samples.get(row.part)[row.place];
    const texts = [prompt, ...replies, ...choices.map(([text]) => text), ...sections.map(([, text]) => text)];
    return texts.some((text) => text.toLowerCase().includes(words));
  });
}

function offer(select, values) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  for (const [value, count] of counts) select.add(new Option(`${value} (${count.toLocaleString("en")})`, value));
}

async function browse() {
  const index = await unpack("sample-index");
  const rows = index.map(([task, docId, tags, part, place]) => ({ task, docId, tags, part, place }));
  offer(byId("task"), rows.map((row) => row.task));
  offer(byId("filter"), rows.flatMap((row) => row.tags).sort());
  let first = 0;
  let latest = 0;

  async function show(from) {
    const request = ++latest;
    const [task, tag, words] = [byId("task").value, byId("filter").value, byId("search").value.trim().toLowerCase()];
    let found = rows.filter((row) => (!task || row.task === task) && (!tag || row.tags.includes(tag)));
    if (words) found = await containing(found, words);
    const entries = await Promise.all(found.slice(from, from + PAGE_SIZE).map(sampleEntry));
    if (request !== latest) return; // The reader has typed on.
    first = from;
    byId("samples").replaceChildren(...entries);
    byId("previous").disabled = from === 0;
    byId("next").disabled = from + PAGE_SIZE >= found.length;
    byId("count").textContent = found.length
      ? `${from + 1} to ${from + entries.length} of ${found.length.toLocaleString("en")}`
      : "No sample matches.";
  }

  for (const id of ["search", "task", "filter"]) byId(id).oninput = () => show(0);
  byId("previous").onclick = () => show(first - PAGE_SIZE);
  byId("next").onclick = () => show(first + PAGE_SIZE);
  await show(0);
}

browse().catch((error) => (byId("count").textContent = `The samples cannot be shown: ${error.message}`));
