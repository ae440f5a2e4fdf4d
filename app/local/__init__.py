"""Everything on one machine: embedded servers, a supervisor and the demo."""
