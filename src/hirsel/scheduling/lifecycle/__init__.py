"""These modules handle the events in the lives of jobs and nodes."""
