"""Parse the command line and print the answers."""
