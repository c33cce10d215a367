const PLAY_MILLISECONDS = 5000;

/** The colour of a step, from 0 (the first) to 1 (the last). All are light, so that text on them stays legible. */
const stepColour = (share) => `hsl(${225 - 190 * share} 85% 80%)`;

/** Spelled out, the special tokens that pad a canvas would crowd out the reply. */
const glyphs = (piece) => (/^(<\|\w+\|>|\[SEP]|\[PAD])$/.test(piece) ? "∎" : piece.replaceAll("\n", "↵\n"));

const percent = (value) => (value > 0 ? `${value}%` : "under 0.1%");

function replySections(reply, ending, trace) {
  const raw = textSection(ending ? `Raw reply (${ending})` : "Raw reply", reply);
  return trace ? [raw, section("How the reply was denoised", ...replay(trace))] : [raw];
}

/** Every token that stood on the canvas, in reading order. Those that were taken back precede their successor. */
function tokensOf({ pieces, steps, confidences, runners_up, taken_back }) {
  const earlier = pieces.map(() => []);
  for (const [position, piece, step, until] of taken_back ?? []) earlier[position].push({ piece, step, until });
  return pieces.flatMap((piece, position) => [
    ...earlier[position].sort((a, b) => a.step - b.step),
    {
      piece,
      step: piece === null ? Infinity : (steps[position] ?? -1), // A given token is there before the first step.
      confidence: confidences[position],
      runnersUp: runners_up?.[position],
      earlier: earlier[position],
    },
  ]);
}

function story({ piece, step, until, confidence, runnersUp }) {
  if (piece === null) return "Left masked";
  const facts = [step < 0 ? "Given" : `Step ${step + 1}`];
  if (confidence != null) facts.push(`confidence ${Math.round(confidence)}%`);
  if (until !== undefined) facts.push(`taken back at step ${until + 1}`);
  const others = (runnersUp ?? []).map(([other, share]) => `${JSON.stringify(other)} ${percent(share)}`);
  return facts.join(", ") + (others.length ? `\nRunners-up: ${others.join(", ")}` : "");
}

/** How one reply was denoised: its canvas, and a slider that replays the steps. */
function replay(trace) {
  const tokens = tokensOf(trace);
  const last = tokens.reduce((most, { piece, step, until }) => Math.max(most, piece === null ? 0 : (until ?? step)), 0);
  const hint = element("p", { className: "note hint" }, "Point at a token for its step, confidence and runners-up.");
  const spans = tokens.map((token) => {
    const text = glyphs(token.piece ?? " ");
    const span = element("span", { title: story(token) }, token.until === undefined ? text : text.replaceAll("\n", ""));
    span.style.setProperty("--step", token.step < 0 ? "#fff" : stepColour(token.step / (last || 1)));
    span.style.setProperty("--confidence", `${token.confidence ?? 0}%`);
    span.onpointerenter = () => (hint.textContent = `${JSON.stringify(token.piece)}: ${span.title}`);
    return span;
  });

  const slider = element("input", { type: "range", min: 0, max: last + 1, ariaLabel: "Steps taken" });
  const position = element("output");
  const play = element("button", {}, "Play");
  let timer = null;

  function showAfter(taken) {
    slider.value = taken;
    position.value = `Step ${taken} of ${last + 1}`;
    const stands = ({ step, until = Infinity }) => step < taken && taken <= until;
    tokens.forEach((token, index) => {
      const { step, until, earlier } = token;
      spans[index].hidden = earlier ? earlier.some(stands) : step >= taken;
      spans[index].classList.toggle("masked", step >= taken);
      spans[index].classList.toggle("taken-back", until < taken);
      spans[index].classList.toggle("fresh", step >= 0 && step === taken - 1 && taken <= last);
    });
  }

  function pause() {
    clearInterval(timer);
    timer = null;
    play.textContent = "Play";
  }

  slider.oninput = () => {
    pause();
    showAfter(slider.valueAsNumber);
  };
  play.onclick = () => {
    if (timer) return pause();
    if (slider.valueAsNumber > last) showAfter(0);
    play.textContent = "Pause";
    const advance = () => (slider.valueAsNumber > last ? pause() : showAfter(slider.valueAsNumber + 1));
    timer = setInterval(advance, Math.min(300, PLAY_MILLISECONDS / (last + 1)));
  };
  showAfter(last + 1);

  const ramp = element("span", { className: "ramp" });
  ramp.style.background = `linear-gradient(90deg, ${[0, 0.25, 0.5, 0.75, 1].map(stepColour)})`;
  const struck = trace.taken_back?.length ? " Tokens that are struck out were taken back." : "";
  const key = `last step. The bar under a token is its confidence; ∎ is a special token.${struck}`;
  return [
    element("pre", { className: "canvas" }, ...spans),
    hint,
    element("div", { className: "controls" }, play, slider, position),
    element("p", { className: "note" }, "First step", ramp, key),
  ];
}
