// Shows a stored schedule's next runs as its form is filled in. The server works them out.
"use strict";
document.addEventListener("DOMContentLoaded", () => {
    const box = document.querySelector(".dq-next-runs");
    const form = box?.closest("form");
    if (!form) {
        return;
    }
    const isTime = ([name]) => /^(cron|every|tz|starts_at|ends_at)(_\d)?$/.test(name);
    const query = () => String(new URLSearchParams([...new FormData(form)].filter(isTime)));
    let asked = query();
    let timer;

    async function show() {
        const current = query();
        if (current === asked) {
            return;
        }
        asked = current;
        // A redirect would be to the login page. Without an answer, the old runs would mislead.
        const response = await fetch(`${box.dataset.url}?${current}`, {redirect: "error"}).catch(() => null);
        const html = response?.ok ? await response.text() : "";
        if (current === asked) {
            box.innerHTML = html;
            box.dispatchEvent(new Event("delayqueue:refreshed", {bubbles: true}));
        }
    }

    // Django's calendar and clock fill their fields in after a click, and send no event.
    for (const type of ["input", "change", "click"]) {
        document.addEventListener(type, () => {
            clearTimeout(timer);
            timer = setTimeout(show, 250);
        });
    }
});
