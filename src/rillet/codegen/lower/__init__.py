"""From a graph to a program of unscheduled loop nests."""
