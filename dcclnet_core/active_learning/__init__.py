"""Active learning: select and rank unlabeled scans for annotation, and generate their drafts."""
