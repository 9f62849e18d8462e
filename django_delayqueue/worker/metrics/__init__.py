"""Live metrics: counted in memory (`meter`), and added to the table now and then (`storing`)."""
