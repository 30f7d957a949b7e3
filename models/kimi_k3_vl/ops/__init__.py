"""One op a file: its launch, torch reference, validity rules and certified cells."""
