const PLAY_MILLISECONDS = 5000;

/** From 0, the first step, to 1, the last. Light throughout, so that the text on it stays legible. */
const stepColour = (share) => `hsl(${225 - 190 * share} 85% 80%)`;

/** Spelled out, the special tokens that pad a canvas would crowd out the reply. */
const glyphs = (piece) => (/^(<\|\w+\|>|\[SEP]|\[PAD])$/.test(piece) ? "∎" : piece.replaceAll("\n", "↵\n"));

/** How one reply was denoised: its canvas, and a slider that replays the steps. */
function replay({ pieces, steps, confidences }) {
  const last = steps.reduce((latest, step) => Math.max(latest, step ?? 0), 0);
  const hint = element("p", { className: "note" }, "Point at a token for its step and confidence.");
  const tokens = pieces.map((piece, position) => {
    const token = element("span", {}, glyphs(piece ?? " "));
    token.title = piece === null ? "Left masked" : `Step ${steps[position] + 1}, confidence ${confidences[position]}%`;
    token.style.setProperty("--step", stepColour(steps[position] / (last || 1)));
    token.style.setProperty("--confidence", `${confidences[position]}%`);
    token.onpointerenter = () => (hint.textContent = `${JSON.stringify(piece)}: ${token.title}`);
    return token;
  });

  const slider = element("input", { type: "range", min: 0, max: last + 1, ariaLabel: "Steps taken" });
  const position = element("output");
  const play = element("button", {}, "Play");
  let timer = null;

  function showAfter(taken) {
    slider.value = taken;
    position.value = `Step ${taken} of ${last + 1}`;
    tokens.forEach((token, index) => {
      token.classList.toggle("masked", steps[index] === null || steps[index] >= taken);
      token.classList.toggle("fresh", steps[index] === taken - 1 && taken <= last);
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
  return [
    element("pre", { className: "canvas" }, ...tokens),
    element("div", { className: "controls" }, play, slider, position),
    element("p", { className: "note" }, "First step", ramp, "last step. The bar under a token is its confidence; ∎ is a special token."),
    hint,
  ];
}
