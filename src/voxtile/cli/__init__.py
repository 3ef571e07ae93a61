"""The `voxtile` command. It needs the `tools` extra."""
