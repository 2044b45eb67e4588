"""`mcbn.fit` on four classifiers, beside other ways to improve their probabilities."""
