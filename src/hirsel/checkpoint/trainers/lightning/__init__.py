"""This package makes Lightning's `Trainer` resumable, and holds every use of its private names."""
