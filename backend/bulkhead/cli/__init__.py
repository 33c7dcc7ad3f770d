"""The `bulkhead` command. A subcommand is a module with `main(arguments)`, and a line in `main.COMMANDS`."""
