"""The `zerocore` command."""
