"""From tables, file names and publishers' layouts to labelled photographs. `reader` runs these steps:

1. `tables` and `sheets` read a file as rows of text under a header.
2. `recognition` finds one of the `layouts`. For any other table, `own_tables` says what each column is for, and
   `value_map` joins spellings.
3. `entries` gives each row to its photographs: by file name (`matching`), or by `patients`, eyes and `visits`.
4. `values` makes each column a task, `graders` takes the majority, and `positive` finds the disease.
"""
