"""`minibatch_rprop`."""
