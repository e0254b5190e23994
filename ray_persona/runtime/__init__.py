"""Ray sessions, cluster checks and the HTTP service."""
