"""Every file that tokcli opens is opened here: input, compression, text decoding, atomic writes and locks."""
