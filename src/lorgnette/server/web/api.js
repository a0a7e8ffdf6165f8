// Calls to the server that this page came from.

/** Fetches a route, and throws an Error with a message for the user unless it succeeds. */
export async function request(path, options) {
  // A relative URL would inherit a password from the page's own address, and fetch refuses that.
  const url = new URL(path, location.origin + location.pathname);
  let response;
  try {
    response = await fetch(url, options);
  } catch {
    throw new Error(
      "The request did not get through. " +
        "Check that the server is running and the file is not too large.",
    );
  }
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null); // A proxy's refusal is not JSON.
  const fallback = `The server answered with status ${response.status}. Try again.`;
  throw new Error(refusal?.error?.message ?? fallback);
}

/** Yields the server-sent events of a response. Throws if it ends in any way but [DONE]. */
export async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) {
      throw new Error("The connection broke off before the answer was complete. Try again.");
    }
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data:")) continue;
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
