"""This package resumes: it chooses, reads, verifies and votes, and only then changes the state."""
