"""The pages of stored schedules. Declared ones are in `reports.schedules`."""
