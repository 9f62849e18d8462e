// Fits a list to a narrow window.
"use strict";

// A row becomes a card there, and has no heading above it, so each cell needs a label.
document.addEventListener("DOMContentLoaded", () => {
    const headings = document.querySelectorAll(".dq-list #result_list thead .text");
    const plain = ".action-checkbox, .field-state, .field-ending, .field-error, .field-error_class";
    for (const cell of document.querySelectorAll(`.dq-list #result_list tbody td:not(${plain})`)) {
        cell.dataset.label = headings[cell.cellIndex]?.textContent.trim() ?? "";
    }
});

// On a phone the filters stand above the list, so fold each to one line that names its choice.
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
