"""The network, its trained form, and the engines that run it. Nothing here knows of slides."""
