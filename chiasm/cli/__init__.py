"""The `chiasm` command and its subcommands."""
