// Client for the dashboard's internal JSON API.
import { persistentStore } from "./storage.js";

const DEFAULT_TIMEOUT_SECONDS = 3;
const LONG_TIMEOUT_SECONDS = 20;

// The server responded with an error status. Other exceptions are network errors.
export class ApiError extends Error {
  constructor(message, changeIndex) {
    super(message);
    this.changeIndex = changeIndex;
  }
}

export const describeError = (error) => (error instanceof ApiError ? error.message : "the dashboard server is not responding");

export const hasStoredToken = () => Boolean(persistentStore.get("token"));

// Moves the session token from the address into storage, which unlike a cookie is specific to the port.
function storeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token === null) return;
  persistentStore.set("token", /^\w+$/.test(token) ? token : null);
  history.replaceState(null, "", location.pathname + location.search);
}

async function sendRequest(endpoint, query, { timeoutSeconds = DEFAULT_TIMEOUT_SECONDS, body } = {}) {
  const token = persistentStore.get("token");
  // The URL is relative, so that a proxy can add a path prefix, and omits any credentials in `location`.
  const url = new URL(`api/${endpoint}?${new URLSearchParams(query)}`, location.origin + location.pathname);
  const isBlob = body instanceof Blob;
  const contentType = isBlob ? "application/octet-stream" : "application/json";
  const response = await fetch(url, {
    method: body ? "POST" : "GET",
    headers: { ...(token && { "X-Session-Token": token }), ...(body && { "Content-Type": contentType }) },
    body: isBlob ? body : JSON.stringify(body),
    signal: AbortSignal.timeout(timeoutSeconds * 1000),
  });
  if (response.ok) return response;
  // The configured token has changed, and the browser prompts for it once.
  if (/^basic/i.test(response.headers.get("WWW-Authenticate"))) location.reload();
  // The HTTP server rejects oversized requests itself, in plain text.
  const content = await response.json().catch(() => ({ error: `${response.status} ${response.statusText}` }));
  throw new ApiError(content.error, content.change_index);
}

export const fetchJson = async (...request) => (await sendRequest(...request)).json();

// An <img> cannot send the token itself.
export const fetchBlob = async (endpoint, query) =>
  (await sendRequest(endpoint, query, { timeoutSeconds: LONG_TIMEOUT_SECONDS })).blob();

// Without `frame`, resolves to the latest image.
export const fetchImage = (camera, frame = "") => fetchBlob("image", { camera, frame });

export const fetchWarnings = async (changes) =>
  (await fetchJson("warnings", {}, { timeoutSeconds: LONG_TIMEOUT_SECONDS, body: { changes } })).warnings;

// Resolves to the new layout.
export const saveChanges = (changes) => fetchJson("layout", {}, { timeoutSeconds: LONG_TIMEOUT_SECONDS, body: { changes } });

storeToken();
addEventListener("hashchange", storeToken);
