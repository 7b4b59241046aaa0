"""How ranks agree on something, apart from the process group that training uses."""
