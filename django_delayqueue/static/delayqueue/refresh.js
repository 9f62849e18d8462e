// Keeps a report page current by replacing #dq-live. The rest of the page is never touched.
"use strict";
(() => {
    const STORAGE_KEY = "delayqueue.refresh";
    const control = document.getElementById("dq-refresh");
    const checkbox = control.querySelector("input");
    const interval = 1000 * control.dataset.seconds;
    const live = () => document.getElementById("dq-live");
    let isFetching = false;

    // A browser may refuse storage. The choice then lasts as long as the page.
    function storage(use) {
        try {
            return use(localStorage);
        } catch {
            return null;
        }
    }

    function report(state) {
        for (const note of control.querySelectorAll("[data-when]")) {
            note.hidden = note.dataset.when !== state;
        }
    }

    function isEdited(field) {
        if (field.options) {
            const chosen = [...field.options].findIndex((option) => option.defaultSelected);
            return field.selectedIndex !== Math.max(chosen, 0);
        }
        return field.value !== field.defaultValue || field.checked !== field.defaultChecked;
    }

    // Rows change places, so a refresh could also put another queue's button under the pointer.
    function isInUse() {
        const selection = getSelection();
        const hovered = matchMedia("(hover: hover)").matches ? ", button:hover" : "";
        return live().querySelector(`:focus-visible, details[open]${hovered}`) !== null
            || [...live().querySelectorAll("input:not([type=hidden]), select, textarea")].some(isEdited)
            || (!selection.isCollapsed && selection.containsNode(live(), true));
    }

    async function fetchFigures() {
        const response = await fetch(location.href, {
            headers: { "X-Delayqueue-Refresh": "1" },
            signal: AbortSignal.timeout(4 * interval),
        });
        const page = new DOMParser().parseFromString(bodyOf(await response.text()), "text/html");
        return response.ok ? page.getElementById("dq-live") : null; // the login page has none
    }

    // A strict Content-Security-Policy would report each inline style in the head again.
    const bodyOf = (html) => html.slice(html.indexOf("<body"));

    async function refresh() {
        if (!checkbox.checked || document.hidden || isFetching) {
            return;
        }
        if (isInUse()) {
            report("waiting");
            return;
        }
        isFetching = true;
        const fresh = await fetchFigures().catch(() => null);
        isFetching = false;
        report(fresh ? null : "failed");
        if (fresh && checkbox.checked && !isInUse()) {
            live().replaceWith(fresh);
            fresh.dispatchEvent(new Event("delayqueue:refreshed", { bubbles: true }));
        }
    }

    checkbox.checked = storage((stored) => stored.getItem(STORAGE_KEY)) !== "off";
    checkbox.addEventListener("change", () => {
        storage((stored) => stored.setItem(STORAGE_KEY, checkbox.checked ? "on" : "off"));
        report(null);
        refresh();
    });
    document.addEventListener("visibilitychange", refresh);
    setInterval(refresh, interval);
    control.hidden = false;
})();
