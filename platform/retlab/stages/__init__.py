"""Ray jobs that schedule the plain functions of the other packages."""
