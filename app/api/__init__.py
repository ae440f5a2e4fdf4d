"""HTTP only: routes, credentials and pages. No SQL."""
