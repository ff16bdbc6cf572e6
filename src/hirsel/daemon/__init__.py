"""The long-lived process of a machine: the controller with its own agent, or the agent of a joined node."""
