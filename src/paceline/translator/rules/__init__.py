"""One rule for each operation that is written straight in LLVM's instructions."""
