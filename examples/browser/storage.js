// One record in IndexedDB. A write is a transaction, so it leaves the old record or the new one.

function inStore(mode, action) {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open("trainmod-digits");
    opening.onerror = () => reject(opening.error);
    opening.onupgradeneeded = () => opening.result.createObjectStore("records");
    opening.onsuccess = () => {
      const transaction = opening.result.transaction("records", mode);
      const request = action(transaction.objectStore("records"));
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => reject(transaction.error);
      opening.result.close(); // once the transaction is over
    };
  });
}

export const read = () => inStore("readonly", (store) => store.get("run"));
export const write = (record) => inStore("readwrite", (store) => store.put(record, "run"));
