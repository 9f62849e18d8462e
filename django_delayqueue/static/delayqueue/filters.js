// On a phone the filters stand above the list, so fold each to one line that names its choice.
"use strict";
document.addEventListener("DOMContentLoaded", () => {
    if (!matchMedia("(max-width: 767px)").matches) {
        return;
    }
    for (const filter of document.querySelectorAll(".dq-list #changelist-filter details")) {
        const chosen = filter.querySelector("li.selected:not(:first-child)");
        if (chosen) {
            const name = document.createElement("strong");
            name.textContent = chosen.textContent.trim();
            filter.querySelector("summary").append(name);
        }
        // A range of times has no choice to name, so it stays in view.
        filter.open = !filter.querySelector("li.selected");
    }
});
