// The buttons above a stored schedule act on what is saved and leave the page, which would lose an edit.
"use strict";
document.addEventListener("DOMContentLoaded", () => {
    const buttons = document.querySelector(".dq-schedule-buttons");
    const note = buttons?.querySelector(".dq-save-first");
    const form = note && document.getElementById(buttons.dataset.form);
    if (!form) {
        return;
    }
    const values = (of) => String(new URLSearchParams(new FormData(of)));

    function update() {
        // Not the values at load time, which the browser may have restored after "Back".
        const asServed = form.cloneNode(true);
        asServed.reset();
        const isEdited = "unsaved" in buttons.dataset || values(form) !== values(asServed);
        note.hidden = !isEdited;
        for (const button of buttons.querySelectorAll("button")) {
            button.disabled = isEdited;
        }
    }

    // Django's calendar and clock fill their fields in after a click, and send no event.
    for (const type of ["input", "change", "click", "pageshow"]) {
        window.addEventListener(type, update);
    }
    update();
});
