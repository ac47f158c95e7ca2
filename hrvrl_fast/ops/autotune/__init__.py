"""Selection of the fastest correct GPU kernel for each operation. `cache` and `dispatch` import without Triton."""
