"""Pictures as requests name them: where their bytes come from, and how large they may be."""
