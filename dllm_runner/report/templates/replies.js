function showReply({ prompt, reply, ending, passes, trace }, index) {
  byId("replies").append(
    element("h2", {}, `Prompt ${index + 1}`),
    element("pre", {}, prompt),
    ...replySections(reply, ending, trace),
    element("p", { className: "note" }, `Forward passes: ${passes}`),
  );
}

unpack("data")
  .then((replies) => replies.forEach(showReply))
  .catch((error) => (byId("replies").textContent = `The replay cannot be shown: ${error.message}`));
