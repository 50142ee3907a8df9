"""The smalti-text command."""
