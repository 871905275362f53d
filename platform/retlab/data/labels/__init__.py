"""From tables, file names and publishers' layouts to labelled photographs."""
