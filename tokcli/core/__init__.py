"""What every other package uses: errors, options, progress and threads."""
