"""Planning in a model that is too large to list: array code around backups of computed outcomes."""
