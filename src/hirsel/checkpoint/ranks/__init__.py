"""How ranks talk to each other, apart from the program's own messages and always with a deadline."""
