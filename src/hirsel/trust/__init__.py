"""This package decides who may reach a pool from another machine, by certificates, invitations and TLS."""
