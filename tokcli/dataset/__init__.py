"""A dataset is an encoded corpus on disk: files of ids, and the manifest that lists them."""
