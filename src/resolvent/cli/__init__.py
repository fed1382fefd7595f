"""The command line: option declarations and printing. The work is done in `resolvent.jobs`."""
