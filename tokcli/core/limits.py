"""The sizes and times at which the code changes its way or gives up.

They are one value, so that a test can shrink them and reach with kilobytes what users reach with gigabytes.
"""


class Limits:
    """Sizes are in bytes, and times in seconds."""

    record = 256 << 20  # a document that cannot be cut into parts
    whole_file = 256 << 20  # a file that is read whole, such as a tokenizer
    weights_block = 4 << 20  # of a model's tensors, in memory at a time
    table_cache = 256 << 20
    search_window = 1 << 14  # It is read at a time in the search for a document's start.
    sampled_block = 1 << 20  # of the text that superwords are learned from
    offsets_part = 1 << 17  # A document of over four of these is aligned in parts.
    offsets_context = 1 << 10  # characters, which is more than the proof of a safe boundary looks at
    ids_worth_a_table = 4096  # For fewer, asking about each is quicker than asking about the whole vocabulary.

    # One text may take this long under a pattern, which is some twenty times what one of linear cost needs.
    pattern_seconds, pattern_seconds_per_character = 10.0, 2e-5
    linear_run = 512  # A repeat that matches fewer characters in a row keeps a scan linear.
    template_value = 1 << 26  # characters or items, in a chat template's result or in any value on the way to it
    template_seconds = 30.0  # for one rendering

    run, run_piece = 16 << 20, 4 << 20  # A mixture's rows go to disk in runs, which are read in pieces.
    least_sorted, most_sorted = 2 << 20, 12 << 20  # in memory at a time
    costly_encoding = 4 << 30  # A budget that the files' sizes could not rule out is filled, if so much is encoded.

    remote_head, remote_piece = 1 << 16, 4 << 20  # An object's head is kept, and its pieces are fetched ahead.
    first_wait, longest_wait = 0.25, 60.0  # before a request is tried again
    lock_beat = 1.5  # Google Cloud Storage allows one write a second to an object.

    checked_chunk, sidecar_page = 1 << 15, 4096  # bytes of ids with one checksum, and documents

    # Saved batch positions and the result of --max-words depend on these, so they can never change.
    counted_block, blocks_between_drops = 1 << 20, 32
    batch_piece, batch_round = 4 << 20, 1 << 20
    shuffled_piece = 1 << 16
    pool_tokens = 1 << 20


LIMITS = Limits()
