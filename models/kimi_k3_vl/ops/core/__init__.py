"""What all ops share: the contract, launching, the kernel cache and the self-check."""
