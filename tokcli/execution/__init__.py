"""An executor runs a task over blocks: on threads, in processes or on Ray."""
