"""The `lorgnette` command.

Each subcommand imports what it needs only when it runs, so that --help answers at once.
"""
