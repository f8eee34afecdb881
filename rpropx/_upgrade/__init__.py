"""Opening saved states. This is the only place that knows the layouts of earlier releases."""
