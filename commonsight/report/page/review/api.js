// The client of the review's server.

/** @import { Requests, Responses } from "#page/types.js" */

/** The server cannot be reached. Its URL has a new token at each start, so a retry cannot succeed. */
export class ServerStoppedError extends Error {}

/**
 * Post `request` to `action`, and return the parsed response. Throw the server's message if it fails.
 * @template {keyof Requests} Action
 * @param {Action} action
 * @param {Requests[Action]} request
 * @returns {Promise<Responses[Action]>}
 */
export async function postAction(action, request) {
  const response = await fetch(action, { method: "POST", body: JSON.stringify(request) }).catch(() => {
    throw new ServerStoppedError("The review's server has stopped. Start it again, and open its new link.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}
