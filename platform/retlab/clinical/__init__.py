"""One model for a study: how it is developed, and how well it does on a cohort."""
