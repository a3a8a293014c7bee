"""A replica's hosts. Node 0 leads: it takes requests, and watches the ranks of every node."""
