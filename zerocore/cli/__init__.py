"""The `zerocore` command, and its subcommands."""
