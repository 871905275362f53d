"""Searches over recipe settings: spaces, proposals, the journal of trials and their ranking."""
