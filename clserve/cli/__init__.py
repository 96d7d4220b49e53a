"""The `clserve` command. A subcommand imports what is heavy only when it runs."""
