"""What becomes of each torch operator. `table.handling` is the place to look one up."""
