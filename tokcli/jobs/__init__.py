"""A job is a function from one frozen settings value to a summary. Commands and the Python API both call these."""
