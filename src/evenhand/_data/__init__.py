"""Turn a source of raw columns into a validated `Dataset` with column roles.

The steps, in order: `arrays` and `roles` resolve the arguments to column names, `selection` chooses
the rows, `schema` chooses a reader for each column, `column_statistics` summarizes all partitions,
and `encoding` turns each partition into `Rows`. `questions` checks what the user must declare.
"""
