"""Job files, and their submission through the Ray Jobs API."""
