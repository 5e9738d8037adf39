"""An encoded corpus on disk: shards, a held-out split, the manifest, and resuming."""
