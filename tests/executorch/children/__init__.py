"""Programs that the tests run in a process of their own. None of them imports torch itself."""
