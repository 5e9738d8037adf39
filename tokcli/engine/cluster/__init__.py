"""Jobs on a Ray cluster: each slice of the input is a task, which runs the same engine as a local job."""
