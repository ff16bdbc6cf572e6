"""Who may speak to a pool from another machine: its authority, its invitations, and TLS on both sides."""
