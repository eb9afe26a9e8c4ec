"""Sensors, each of which gives every patch one discrete reading. To add one, see docs/development.md."""
