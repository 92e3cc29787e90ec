"""The firewall over HTTP."""
