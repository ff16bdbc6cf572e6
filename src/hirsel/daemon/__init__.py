"""The daemon is a machine's long-lived process: the controller with its agent, or a joined node's agent."""
