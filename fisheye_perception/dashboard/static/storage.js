// JSON values in Web Storage, or in memory where the browser denies it.

function createStore(storageName) {
  const fallbackValues = new Map();
  const getStorageKey = (key) => `fisheye:${location.pathname}:${key}`; // a proxy can serve several rooms
  return {
    get(key) {
      try {
        return fallbackValues.has(key) ? fallbackValues.get(key) : JSON.parse(window[storageName].getItem(getStorageKey(key)));
      } catch {
        return null;
      }
    },
    set(key, value) {
      try {
        window[storageName].setItem(getStorageKey(key), JSON.stringify(value));
        fallbackValues.delete(key);
      } catch {
        fallbackValues.set(key, value);
      }
    },
  };
}

export const persistentStore = createStore("localStorage");
export const tabStore = createStore("sessionStorage");
