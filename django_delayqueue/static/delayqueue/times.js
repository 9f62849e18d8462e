// Times are drawn in Django's current time zone. Where the browser's differs, add that too.
"use strict";
["DOMContentLoaded", "delayqueue:refreshed"].forEach((name) => document.addEventListener(name, (event) => {
    const format = new Intl.DateTimeFormat(undefined, {
        month: "short", day: "numeric", hour: "numeric", minute: "numeric", timeZoneName: "short",
    });
    for (const time of event.target.querySelectorAll("time.dq-time")) {
        const offset = /([+-])(\d\d):(\d\d)$/.exec(time.dateTime);
        const moment = new Date(time.dateTime);
        if (!offset || Number.isNaN(moment.getTime())) {
            continue;
        }
        const minutes = Number(offset[1] + "1") * (offset[2] * 60 + Number(offset[3]));
        if (minutes === -moment.getTimezoneOffset()) {
            continue;
        }
        if (time.title) {
            time.title += ` · ${format.format(moment)}`;
        } else {
            time.append(` · ${format.format(moment)}`);
        }
    }
}));
