"""All that reads the interpreter's frames and bytecode."""
