"""`mcbn.fit` on five classifiers, beside other ways to improve their probabilities."""
