"""The network, its description and its engines. It knows nothing of slides."""
