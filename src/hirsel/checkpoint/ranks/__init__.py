"""This package lets ranks communicate, apart from the program's own messages and always with a deadline."""
