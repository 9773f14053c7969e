"""One file for each family, stating how it differs from the others."""
