"""The audit log, and notifications to channels."""
