"""Running a network on a CPU or a GPU."""
