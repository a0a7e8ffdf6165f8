// Calls to the server that this page came from.

// By status. The server words these refusals for programmers, before it knows who is asking.
const REFUSALS = {
  401: "The server no longer takes your key. Reload this page, and enter the new key.",
  404: "The server no longer has this model. Reload this page to see those that it has.",
  408: "The upload stalled. Check your connection, and press Read again.",
  413: "The file is too large for this server. Split it, or save it at a lower resolution.",
  429: "The server is busy. Wait a little, and press Read again.",
};

/**
 * Fetches a route, and throws an Error with a message for the user unless it succeeds. The Error's
 * `field` names the field of the request that is at fault, if the server has named one.
 */
export async function request(path, options) {
  // A relative URL would inherit a password from the page's own address, and fetch refuses that.
  const url = new URL(path, location.origin + location.pathname);
  let response;
  try {
    response = await fetch(url, options);
  } catch {
    throw new Error(
      "The request did not get through. Check that the server is running and the file is not " +
        "too large. If the file has changed since you chose it, choose it again.",
    );
  }
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null); // A proxy's refusal is not JSON.
  const fallback = `The server answered with status ${response.status}. Try again.`;
  const error = new Error(REFUSALS[response.status] ?? refusal?.error?.message ?? fallback);
  error.field = refusal?.error?.param;
  throw error;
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
