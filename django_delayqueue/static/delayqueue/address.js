// Rewrite this page's entry in the browser's history. A confirmation is the answer to a POST, which
// Back would ask to send again. And a message's full address finds it even after it has moved on.
"use strict";
document.addEventListener("DOMContentLoaded", () => {
    const marked = document.querySelector(".dq [data-address]");
    if (marked) {
        const address = new URL(location.href);
        for (const [name, value] of new URLSearchParams(marked.dataset.address)) {
            address.searchParams.set(name, value);
        }
        history.replaceState(null, "", address);
    }
});
