"""These modules write shards and their manifest, and resume a run that was killed."""
