"""The dashboard serves one user from a process of their own, so no browser talks to the controller."""
