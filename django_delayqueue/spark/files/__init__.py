"""Reading files as people save them. The executors do it; the driver looks only at the start."""
