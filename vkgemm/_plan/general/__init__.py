"""The general operations: elementwise chains, indexing, reductions, running totals, softmax and sorting."""
