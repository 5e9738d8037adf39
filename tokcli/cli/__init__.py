"""The command line: flags in, text out. Only this package prints or exits."""
