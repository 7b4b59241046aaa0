"""How the processes of one attempt talk: signals, status pages and messages."""
