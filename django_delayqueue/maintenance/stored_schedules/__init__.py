"""What the rows of `StoredSchedule` mean, and what an edit does. `cron.stored` offers the ticks."""
